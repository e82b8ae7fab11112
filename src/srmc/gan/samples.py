"""The result of the GAN samplers."""

from dataclasses import dataclass

import numpy as np

from srmc.diagnostics.problems import Problem, format_diagnostics


@dataclass(frozen=True, eq=False)
class Samples:
    """Independent samples, along the first axis of each array.

    Attributes:
        evaluations: the number of passes through both networks. In `refine`, each includes a gradient.
        acceptance: the fraction of proposals accepted; in `refine`, the kernel's mean acceptance probability.
        steps: per chain, or 0 for `reject`.
        problems: the failed diagnostic checks.
    """

    draws: np.ndarray
    latents: np.ndarray
    logits: np.ndarray
    evaluations: int
    acceptance: float
    steps: int
    problems: list[Problem]

    @property
    def verdict(self) -> str:
        """The diagnostic summary."""
        return format_diagnostics(self.problems)

    def __repr__(self) -> str:
        cost = f"{self.evaluations / len(self.draws):,.1f} evaluations per sample, acceptance {self.acceptance:.3g}"
        return f"{len(self.draws):,} samples of shape {self.draws.shape[1:]}: {cost}.\n{self.verdict}"
