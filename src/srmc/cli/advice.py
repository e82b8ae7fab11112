"""The library's messages recommend Python arguments. The command recommends its own options instead."""

SHARED_NAMES = "chains", "draws", "kernel", "keep", "step_size", "thin", "warmup"
REPLACEMENTS = {
    "`fit.extend` continues it": "With `--checkpoint`, the same command continues it",
    "`fit.extend`": "`--draws`",
    "`tempering=srmc.ParallelTempering()`": "`--tempering`",
    "`tempering=`": "`--tempering`",
    "`kernel=srmc.NUTS(target_accept=0.99)`": "`--kernel nuts --target-accept 0.99`",
    "`srmc.Gibbs()`": "`--kernel gibbs`",
    "`thin`, `keep` or `track`": "`--thin` or `--keep`",
    "`reparameterize`, `warmup`": "reparameterization, `--warmup`",
    "`warmup=0`": "`--warmup 0`",
    "`checkpoint=`, the same call": "`--checkpoint`, the same command",
    "`support=`": "`support` in the model file",
    "`data=`": "`--data`",
    "drop or fill it before sampling": "fill it in, or pass `--drop-missing` with a CSV file",
    "var_names must": "--var-names must",
} | {f"`{name}`": f"`--{name.replace('_', '-')}`" for name in SHARED_NAMES}


def recommend_options(text: str) -> str:
    for argument, option in REPLACEMENTS.items():
        text = text.replace(argument, option)
    return text
