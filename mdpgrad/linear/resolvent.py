"""The long run of a chain, from the kernels for discounted systems.

With a tiny δ, R = δ (I - (1 - δ) P_π)⁻¹ is the chain that takes about 1/δ steps at once. It has the stationary laws
of P_π, is never periodic, and needs no state to be singled out as recurrent. If P_π forgets its start in T steps,
each product with R shrinks an error to about δ T of itself, so two or three solves reach rounding.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend.interrupts import while_any
from mdpgrad.backend.runs import keep, largest, scrambled, total, with_ndim
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import PerRun, PerState, PyTree
from mdpgrad.linear.kernel import Chain, Kernel

#: Refinement ends after so many rounds, or with one that leaves this share of the last change.
_MOST_ROUNDS, _SLOWEST = 100, 0.9
#: An entry of the law that falls by this factor in one round is on its way to 0, or to far below its present size.
_STEEP_FALL = 1024


def leak_of(kernel: Kernel, dtype: np.dtype) -> float:
    """δ. It must stand clear of the rounding of 1 - δ, and an iterative kernel may need 1/δ steps."""
    return float(jnp.finfo(dtype).eps) ** (0.6 if kernel.is_direct else 0.3)


class _Round(NamedTuple):
    rounds: Array
    x: PerState
    residual: PerState
    #: Of the last change to x.
    size: PerRun


@pytree
class Resolvent:
    """Nothing here is differentiated."""

    #: With each row divided by its `mass`, since one that exceeded 1 by more than δ would undo the discount.
    chain: Chain
    mass: PerState
    kernel: Kernel
    factors: PyTree
    #: 1/δ, as the factors have it. Their rounding moves it by a share of eps/δ, which differs from class to class.
    row_sums: PerState
    #: An estimate of T, which ends near 1/δ.
    mixing_time: PerRun

    @classmethod
    def of(cls, chain: Chain, kernel: Kernel) -> "Resolvent":
        pi, ones = chain.pi, jnp.ones_like(chain.pi[:, 0])
        mass = keep(chain.pull(ones[..., :1] if pi.ndim == 3 else ones))
        chain = dataclasses.replace(chain, pi=keep(pi / mass[:, None]))
        gamma = chain.gamma * (1 - leak_of(kernel, pi.dtype))
        factors = kernel.factor(dataclasses.replace(chain, gamma=gamma))
        # R evens out any vector, all but a share of δ T. A loop over the two solves compiles only one.
        probe = with_ndim(scrambled(ones.shape[:1]).astype(pi.dtype) / 2**29, ones.ndim) * ones
        row_sums, summed = lax.map(lambda b: kernel.solve(factors, b, False, None), jnp.stack([ones, probe]))
        spread = largest(summed / row_sums) + largest(-summed / row_sums)
        row_sums = row_sums if kernel.is_direct else ones / (1 - gamma)[None]
        return cls(chain, mass, kernel, factors, row_sums, jnp.maximum(spread / (1 - gamma), 1))

    def _product(self, x: PerState, transposed: bool) -> PerState:
        """R x, or Rᵀ x."""
        if transposed:
            return keep(self.kernel.solve(self.factors, x, True, None) / self.row_sums)
        return keep(self.kernel.solve(self.factors, keep(x / self.row_sums), False, None))

    def stationary_law(self, start: PerState, needed: Array) -> PerState:
        """The limit of `start` Rᵏ, or NaN if it was not reached. Transient states get exact zeros."""
        kernel, dtype = self.kernel, start.dtype
        # A round that changes the law by this share leaves an error of about eps·T, as rounding does.
        settled = max(kernel.residual_units * float(jnp.finfo(dtype).eps), kernel.backward_error(dtype))
        settled /= leak_of(kernel, dtype)

        def is_moving(old: PerState, new: PerState) -> Array:
            size = new if self.kernel.by_entry else largest(new)[None]
            return largest(abs(new - old) - settled * size) > jnp.finfo(new.dtype).tiny * 2**20

        def refine(last: tuple[Array, PerState], _: Array) -> tuple[tuple[Array, PerState], Array]:
            count, law = last
            new = jnp.maximum(self._product(law, True), 0)
            new /= total(new)[None]
            moving = is_moving(law, new)
            # From above, a tiny entry would need many rounds to fall to its size. From 0 it needs one.
            new = jnp.where((count > 0) & (new < law / _STEEP_FALL) & moving[None], 0, new)
            new = jnp.where((moving & (count == _MOST_ROUNDS))[None], jnp.nan, new)
            return (count + 1, new), (moving | (count == 0)).any() & (count < _MOST_ROUNDS)

        law = while_any(self.kernel.switch, refine, (jnp.array(0), start), needed)[1] / self.mass
        return keep(law / total(law)[None])

    def deviation(self, b: PerState, transposed: bool) -> PerState:
        """The x = Σ_t P_πᵗ b that solves x - P_π x = b, for a `b` whose long-run mean is 0; or the same for P_πᵀ.

        A round solves for the residual with the discount 1 - δ. That magnifies what rounding left of its mean,
        which subtracting R times the result removes, in each recurrent class.
        """
        step, eps = self.chain.push if transposed else self.chain.pull, jnp.finfo(b.dtype).eps

        def refine(last: _Round, _: Array) -> tuple[_Round, Array]:
            # That solve is R/δ, so a loop compiles one for both products.
            side = last.residual if transposed else last.residual * self.row_sums
            rough, mean = lax.scan(lambda x, _: (self._product(x, transposed),) * 2, side, length=2)[1]
            change = (rough - mean) * self.row_sums if transposed else rough - mean
            x, size = keep(last.x + change), largest(abs(change))
            # The error that is left is about the next change, which is as much smaller again as this one was.
            shrinkage = jnp.where(last.rounds == 0, 0.5, size / last.size)
            is_close = size * shrinkage <= eps * self.kernel.residual_units * largest(abs(x))
            goes_on = (~is_close & (shrinkage < _SLOWEST)).any() & (last.rounds < _MOST_ROUNDS)
            return _Round(last.rounds + 1, x, keep(b + step(x) - x), size), goes_on

        b = b if transposed else b / self.mass
        first = _Round(jnp.array(0), jnp.zeros_like(b), b, jnp.ones_like(b[0]))
        x = while_any(self.kernel.switch, refine, first, (b != 0).any()).x
        return x / self.mass if transposed else x
