"""Shape aliases.

`runs` is nothing for a single call and one trailing axis inside a sweep, of length 1 in an array that all runs share.
"""

from typing import Any, Literal

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

type PerRun = Float[Array, "*#runs"]
type PerState = Float[Array, "S *#runs"]
type PerPair = Float[Array, "S A *#runs"]
#: The available actions, which may be the same in all states or in all runs.
type Mask = Bool[Array, "#S #A ..."]
type PairFlags = Bool[Array, "S A *#runs"]
type Matrix = Float[Array, "S S *#runs"]

#: Checks and plans use NumPy on concrete values, where it needs no compilation, and JAX on traced ones. A function
#: whose result is of whichever kind it was given returns `Any`, since its callers know which that is.
type AnyArray = np.ndarray | Array
type PyTree = Any
#: Whatever a user may pass for numbers: a scalar, nested lists, a NumPy or JAX array, or a tracer.
type Numbers = Any
type Criterion = Literal["discounted", "average"]
type Solver = Literal["auto", "direct", "iterative"]
