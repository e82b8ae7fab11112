"""Improve the samples of a trained GAN, by drawing from p_generator(x)·exp(logit(x)) with its discriminator."""

from srmc.gan.calibration import calibrate
from srmc.gan.independence import metropolis_hastings
from srmc.gan.kernel import RedrawMALA
from srmc.gan.refinement import refine
from srmc.gan.rejection import reject
from srmc.gan.samples import Samples
from srmc.gan.target import LatentTarget, latent_target

__all__ = [
    "LatentTarget",
    "RedrawMALA",
    "Samples",
    "calibrate",
    "latent_target",
    "metropolis_hastings",
    "refine",
    "reject",
]
