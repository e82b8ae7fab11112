"""Score repellence: a history of features, the tilt that it puts on the target, and the choice of its strength."""

from srmc.repellence.base import RepellenceRule
from srmc.repellence.config import Repellence
from srmc.repellence.published import PublishedRepellence
from srmc.repellence.wrapper import BatchState, Repelled

__all__ = ["BatchState", "PublishedRepellence", "Repelled", "Repellence", "RepellenceRule"]
