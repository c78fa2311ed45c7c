"""How a sparse model's pattern stays known after `jit` has replaced its indices by tracers."""

import dataclasses
import weakref
from collections.abc import Sequence

from jax import Array


@dataclasses.dataclass(frozen=True, init=False)
class Origin:
    """The concrete indices that a model last had.

    It has no fields, so all origins are equal: models with different patterns still stack and share a program. That
    program may then be run on other indices, and so must compare them before it relies on these.
    """

    def __init__(self, indices: Sequence[Array] = ()) -> None:
        # JAX's caches keep a model's structure for good, and should not keep its arrays with it.
        vars(self)["references"] = list(map(weakref.ref, indices))

    def indices(self) -> list[Array]:
        """None of them if any is gone."""
        indices = [reference() for reference in vars(self)["references"]]
        return [] if any(x is None or x.is_deleted() for x in indices) else indices

    def __reduce__(self) -> tuple:
        return Origin, (self.indices(),)
