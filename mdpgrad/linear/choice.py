"""Which kernel serves a call."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from mdpgrad.backend import machine
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import derived_from, is_traced, remembered
from mdpgrad.backend.types import Numbers, Solver
from mdpgrad.linear.costs import cost_of
from mdpgrad.linear.criteria import may_need_ends
from mdpgrad.linear.kernel import Kernel, MatrixKernel
from mdpgrad.linear.kernels.block_lu import BlockLU
from mdpgrad.linear.kernels.dense_lu import DenseLU
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.linear.kernels.elimination_plan import plan_elimination
from mdpgrad.linear.kernels.iterative import Iterative, JacobiOrLU
from mdpgrad.linear.kernels.reduction_plan import plan_reduction
from mdpgrad.linear.kernels.scalar_lu import FEW_STATES, MOST_STATES, ScalarLU
from mdpgrad.linear.structure import mixes_rapidly, neighbours, with_product_layouts
from mdpgrad.model.mdp import MDP
from mdpgrad.model.sparse_matrix import SparseMatrix
from mdpgrad.model.storage import Sparse

#: `auto` is direct for a single call up to this many states.
DIRECT_LIMIT = 1500
_CHECK_DIRECT_LIMIT = 4000
#: `direct` factors a sparse model as a dense matrix up to this many states (512 MB in float64).
DENSIFY_LIMIT = 8000
#: `BlockLU` is unrolled up to this many states for many solves, and serves a single call up to `_ONE_BLOCK`.
_TINY, _ONE_BLOCK = 12, 18
#: The states in a block, and the most for which blocks may serve many solves, or a few. More take long to compile.
BLOCK, _LARGEST_IN_BLOCKS, _WITHOUT_LAPACK = 8, 64, 30
#: The cost of iteration is the less certain, so it has to be this much faster.
_ITERATION_HANDICAP = 1.25
_LONGEST_PLAN = 4e6
#: A second branch doubles the time to compile, so it has to be this much faster.
_WORTH_A_BRANCH = 2
_WIDE_ON_GPU = 2**13


def choose_kernel(
    mdp: MDP,
    solver: Solver,
    *,
    repeated: bool = False,
    batched: bool = False,
    planned: bool = True,
    transposes: bool = True,
    tolerance: Numbers = None,
) -> Kernel:
    """`repeated` is for the many solves of an optimisation, and `batched` for a trailing run axis.

    A plan's size depends on the sparsity pattern, so without `planned` one program serves all patterns.
    Without `transposes`, an iterative kernel prepares nothing for them.
    """
    if solver not in ("auto", "direct", "iterative"):
        raise InputError(f'solver must be "auto", "direct" or "iterative", got {solver!r}')

    def choose() -> Kernel:
        kernel = _choose(mdp, solver, repeated, batched, planned)
        if isinstance(kernel, Iterative) and planned and transposes:
            kernel = with_product_layouts(kernel, mdp.storage.rows, batched)
        return dataclasses.replace(kernel, undiscounted=may_need_ends(mdp))

    # Choosing takes as long as a small solve.
    kernel = remembered(mdp, (solver, repeated, batched, planned, transposes, machine.on_accelerator()), choose)
    if tolerance is not None and isinstance(kernel, Iterative):
        return dataclasses.replace(kernel, by_entry=False, tolerance=tolerance)
    return kernel


def with_kernel[T](call: Callable[[Kernel], T], mdp: MDP, solver: Solver, **options: Any) -> T:
    """`call(choose_kernel(...))`, except that a sparse model which is an argument of `jit` keeps its plan.

    The program then has a second branch, for models of that shape with another pattern.
    """
    known = mdp.storage.as_at_origin() if isinstance(mdp.storage, Sparse) and solver != "iterative" else None
    planned = known and choose_kernel(dataclasses.replace(mdp, storage=known), solver, transposes=False)
    if known is None or not isinstance(planned, Elimination):
        return call(choose_kernel(mdp, solver, **options))
    general = choose_kernel(mdp, "auto" if mdp.n_states > DENSIFY_LIMIT else solver, **options)
    general_cost, planned_cost = (cost_of(x.work(known), False) for x in (general, planned))
    if general.is_direct and general_cost < _WORTH_A_BRANCH * planned_cost:
        return call(general)
    pairs = zip(known.rows.indices, cast(Sparse, mdp.storage).rows.indices, strict=True)
    # A copy, since the program outlives the model, whose arrays may even be donated to it.
    is_same = jnp.stack([(new == np.array(old)).all() for old, new in pairs]).all()
    return lax.cond(is_same, lambda: call(planned), lambda: call(general))


def _choose(mdp: MDP, solver: Solver, repeated: bool, batched: bool, planned: bool) -> Kernel:
    storage, rows, n_states = mdp.storage, mdp.storage.rows, mdp.n_states
    if solver == "iterative":
        return Iterative(by_entry=False)
    if machine.on_accelerator() and repeated and (for_gpu := _for_many_solves_on_gpu(mdp, planned)) is not None:
        return for_gpu
    if solver == "auto" and not storage.is_stored and not storage.has_small_table:
        return Iterative()  # its matrix would take a product for each state
    if n_states <= (_TINY if repeated else _ONE_BLOCK):
        return BlockLU(_TINY // 2 if batched else n_states, unrolled=repeated)

    def cost(kernel: Kernel) -> float:
        return cost_of(kernel.work(storage), batched) * (1 if kernel.is_direct else _ITERATION_HANDICAP)

    best: Kernel = DenseLU()
    if repeated and n_states <= _LARGEST_IN_BLOCKS:
        best = min(best, BlockLU(BLOCK, unrolled=False), key=cost)
    rival, may_iterate = cost(best), solver == "auto" and repeated and storage.is_stored and not is_traced(storage)
    if solver == "auto" and n_states > DIRECT_LIMIT:
        best = Iterative()
    elif may_iterate and cost(JacobiOrLU()) < rival and mixes_rapidly(storage):
        best, rival = JacobiOrLU(), cost(JacobiOrLU())
    if planned and rows is not None and not is_traced(rows.indices):
        budget = min(rival / cost_of({"plan: instructions": 1}, batched), max(_LONGEST_PLAN, 10 * n_states))
        kernel = derived_from(
            rows.indices, (budget, machine.on_accelerator()), lambda: _sparse_elimination(rows, budget)
        )
        if kernel is not None and cost(kernel) < rival:
            return kernel
    if best.is_direct and storage.table is None and n_states > DENSIFY_LIMIT:
        cause = "is too wide for sparse elimination" if storage.is_stored else "is an operator"
        if rows is not None and is_traced(rows.indices):
            cause = "has traced successors (close over it to allow sparse elimination)"
        raise InputError(
            f'solver="direct" would need a dense {n_states} x {n_states} matrix, since this model '
            f'{cause}; use solver="auto"'
        )
    return best


def _dense_on_gpu(n_states: int) -> MatrixKernel | None:
    if n_states <= _TINY:
        return ScalarLU() if n_states <= FEW_STATES else BlockLU(n_states, unrolled=True)
    return BlockLU(BLOCK, unrolled=False) if n_states <= _LARGEST_IN_BLOCKS else None


def _for_many_solves_on_gpu(mdp: MDP, planned: bool) -> Kernel | None:
    rows, n_states = mdp.storage.rows, mdp.n_states
    if not planned or rows is None or is_traced(rows.indices) or _is_too_wide(rows, _LONGEST_PLAN):
        return _dense_on_gpu(n_states)
    return derived_from(rows.indices, "reduction", lambda: plan_reduction(*rows.edges(), n_states, _dense_on_gpu))


def for_width(mdp: MDP, kernel: Kernel, width: int) -> Kernel:
    """A wide batch on a GPU waits for memory, and so takes the kernel that is quick to run and not to build."""
    is_small = isinstance(kernel, BlockLU) and mdp.n_states <= MOST_STATES
    is_wide = machine.on_accelerator() and width >= _WIDE_ON_GPU
    return ScalarLU(undiscounted=kernel.undiscounted) if is_small and is_wide else kernel


def quickest_to_build(mdp: MDP, kernel: Kernel) -> Kernel:
    """For a few solves. LAPACK's first use imports SciPy, which takes as long as ten thousand small ones."""
    if kernel.is_direct and mdp.n_states <= _WITHOUT_LAPACK:
        return BlockLU(mdp.n_states, unrolled=False, undiscounted=kernel.undiscounted)
    return kernel


def avoid_lapack(mdp: MDP, kernel: Kernel) -> Kernel:
    """Return `kernel` with Gauss-Jordan elimination in place of LAPACK's LU, which a fused kernel cannot call."""
    if isinstance(kernel, JacobiOrLU):
        return dataclasses.replace(kernel, direct=BlockLU(mdp.n_states, unrolled=False))
    if isinstance(kernel, DenseLU):
        block = BLOCK if mdp.n_states <= _LARGEST_IN_BLOCKS else mdp.n_states
        return BlockLU(block, unrolled=False, undiscounted=kernel.undiscounted, by_entry=kernel.by_entry)
    return kernel


def most_accurate_kernel(mdp: MDP, solver: Solver) -> Kernel:
    """As `choose_kernel`, but `auto` is direct wherever a factorisation takes no more than seconds."""
    kernel = choose_kernel(mdp, solver)
    if solver == "auto" and not kernel.is_direct and mdp.n_states <= _CHECK_DIRECT_LIMIT:
        return DenseLU(undiscounted=kernel.undiscounted)
    return kernel


def _is_too_wide(rows: SparseMatrix, budget: float) -> bool:
    """This rules out most large models before all their edges are sorted."""
    return rows.row_shape[0] > DIRECT_LIMIT and rows.row_shape[0] * neighbours(rows) ** 2 > budget


def _sparse_elimination(rows: SparseMatrix, budget: float) -> Elimination | None:
    return None if _is_too_wide(rows, budget) else plan_elimination(*rows.edges(), rows.row_shape[0], budget)
