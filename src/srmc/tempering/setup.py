"""Turn the start of an untempered run into that of a tempered one."""

from dataclasses import replace

from srmc.adaptation.schedule import WindowedWarmup
from srmc.adaptation.stage import WarmupStage
from srmc.engine.state import SamplerState
from srmc.errors import InputError
from srmc.kernels import Kernel
from srmc.recording.findings import Findings
from srmc.targets import Target
from srmc.targets.normalization import STAN_CONSTANTS
from srmc.tempering.config import ParallelTempering, TemperingConfig
from srmc.tempering.warmup import LadderWarmup

UNTEMPERED_WARMUP_DIVISOR = 3  # Empirical: a third of a warm-up of fixed length precedes the ladder's.
DROPPED_CONSTANTS = f"The evidence is withheld, since {STAN_CONSTANTS}"


def require_tempering_support(kernel: Kernel | None, warmup_step_count: int | None) -> None:
    if kernel and not kernel.is_adjusted:
        raise InputError("Tempering needs exact moves, so it does not take an unadjusted kernel.")
    if warmup_step_count == 0:
        raise InputError("Tempering needs a warm-up to choose its temperatures, so omit `warmup=0`.")


def add_tempering(
    config: TemperingConfig, target: Target, warmup: WindowedWarmup, sampler: SamplerState, findings: Findings
) -> tuple[tuple[WarmupStage, ...], SamplerState, Findings]:
    """Add the ladder's stage of warm-up, and remove the rules that tempering cannot keep."""
    if target.program and target.program.may_drop_constants:
        findings = replace(findings, may_drop_constants=True).add_note(DROPPED_CONSTANTS)
    if sampler.rule:
        sampler = sampler.with_rule(None)
        findings = findings.add_note("Under tempering, continuous parameters are not repelled.")
    if sampler.blocks and target.reference and not target.reference.is_uniform:
        findings = findings.add_note(
            "With a reference on discrete variables, Gibbs evaluates the whole density for each."
        )
    blocks, states = list(sampler.blocks), list(sampler.chains.discrete)
    for index, block in enumerate(blocks):
        # A swap needs a tilt that is independent of the state, and only that of Gibbs is.
        if not (block.kernel.is_gibbs and isinstance(config, ParallelTempering)):
            blocks[index], states[index] = block._replace(rule=None), states[index]._replace(history=None)
    total = warmup.requested_step_count
    untempered = None if total is None else total // UNTEMPERED_WARMUP_DIVISOR
    ladder_warmup = LadderWarmup(config, total and total - total // UNTEMPERED_WARMUP_DIVISOR)
    stages = replace(warmup, requested_step_count=untempered), ladder_warmup
    return stages, replace(sampler, blocks=tuple(blocks)).with_chains(discrete=states), findings
