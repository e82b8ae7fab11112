"""Maps between a kernel's coordinates and the target's unconstrained coordinates.

A kernel moves in z. The `Preconditioner` maps z to w, and an optional `Transform` maps w to the unconstrained
coordinates x. Without a transform, w is x.
"""

from srmc.transforms.base import Transform
from srmc.transforms.preconditioner import Preconditioner

__all__ = ["Preconditioner", "Transform"]
