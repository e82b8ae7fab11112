"""The magnetization and energy of a 32 × 32 Ising model across its phase transition.

python examples/ising_transition.py FIGURE.png
"""

import sys
import warnings
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import srmc

LATTICE_SHAPE = 32, 32
CHAIN_COUNT = 4
CRITICAL_COUPLING = np.log(1 + np.sqrt(2)) / 2
COUPLINGS = np.linspace(0.25, 0.6, 15)
SNAPSHOT_INDICES = 1, 6, 8, 12  # The couplings at which a draw is plotted.


def compute_observables(x, model, coupling):
    return {"magnetization": abs(2 * x.mean() - 1), "energy": model.energy(x) / coupling / x.size}


warnings.simplefilter("ignore", srmc.SamplingWarning)  # The ordered phase is expected to report `missed_mode`.
figure = plt.figure(figsize=(8, 4.5), layout="constrained")
panels = figure.subplot_mosaic([[*SNAPSHOT_INDICES], ["magnetization", "magnetization", "energy", "energy"]])
# In the ordered phase the magnetization keeps its sign, so all chains start aligned and its absolute value is tracked.
starts = np.ones((CHAIN_COUNT, *LATTICE_SHAPE))
for index, coupling in enumerate(COUPLINGS):
    model = srmc.energy.Ising(srmc.energy.lattice(*LATTICE_SHAPE), coupling)
    track = partial(compute_observables, model=model, coupling=coupling)
    fit = srmc.sample(model, starts=starts, track=track, keep=["x"], draws=8000, thin=40, seed=index)
    mean, mcse = fit.estimate()
    for name in mean:
        panels[name].errorbar(coupling, mean[name], 2 * mcse[name], fmt="k.")
    if index in SNAPSHOT_INDICES:
        panels[index].imshow(fit.draws[0, -1], cmap="gray", vmin=0, vmax=1)
        panels[index].set(title=f"coupling {coupling:.2f}", xticks=[], yticks=[])

ordered_couplings = np.linspace(CRITICAL_COUPLING + 1e-9, COUPLINGS[-1], 200)
exact_magnetization = (1 - np.sinh(2 * ordered_couplings) ** -4) ** 0.125
panels["magnetization"].plot(ordered_couplings, exact_magnetization, label="infinite lattice")
panels["magnetization"].legend()
for name, label in [("magnetization", "|magnetization|"), ("energy", "energy per spin")]:
    panels[name].axvline(CRITICAL_COUPLING, color="gray", linestyle=":")
    panels[name].set(xlabel="coupling", ylabel=label)
figure.savefig(sys.argv[1], dpi=90)
