"""Letting Ctrl-C end a compiled loop.

Python gets its `KeyboardInterrupt` while it waits for a result, but XLA has no way to cancel the program, which
would keep a core busy to its end. On a CPU a JAX array can share its memory with a NumPy one. A loop that looks
its condition up in such an array ends at its next pass once the host has cleared that array.
"""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool

from mdpgrad.backend import machine
from mdpgrad.backend.compiling import is_outermost
from mdpgrad.backend.shards import varying
from mdpgrad.backend.types import PyTree

#: [False, True] until Ctrl-C, and then [False, False]. None where nothing can interrupt.
type Switch = Bool[Array, "2"] | None

#: XLA copies a host array that is not aligned to this many bytes.
_ALIGNMENT = 64


class _Shared(threading.local):
    """One for each thread, so that Ctrl-C spoils no other thread's work."""

    arrays: tuple[np.ndarray, Array] | None = None


_shared = _Shared()


def _new_arrays() -> tuple[np.ndarray, Array]:
    memory = np.zeros(_ALIGNMENT + 2, bool)
    on_host = memory[-memory.ctypes.data % _ALIGNMENT :][:2]
    on_host[1] = True
    return on_host, jax.device_put(on_host, may_alias=True)


def interruptibly[T](call: Callable[[Switch], T]) -> T:
    """`call(switch)`, once its last program has ended. What an interrupted call computes is never seen."""
    if not is_outermost() or machine.on_accelerator():
        return call(None)
    # A nested call gets arrays of its own, so its exception cannot cancel this call's loops.
    (on_host, switch), _shared.arrays = _shared.arrays or _new_arrays(), None
    try:
        result = call(switch)
        jax.tree.leaves(result)[0].block_until_ready()
    except BaseException:  # a signal handler may raise any exception
        on_host[1] = False
        raise
    _shared.arrays = on_host, switch
    return result


def while_loop[T](switch: Switch, goes_on: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
    """`lax.while_loop`, which the switch can end."""
    if switch is None:
        return lax.while_loop(goes_on, lambda state: varying(body(state)), varying(start))
    # Indexing by the condition keeps XLA from reading the switch only once, before the loop.
    return lax.while_loop(
        lambda state: lax.dynamic_index_in_dim(switch, goes_on(state).astype(jnp.uint8), keepdims=False), body, start
    )


def while_any[T](switch: Switch, body: Callable[[T, Array], tuple[T, Array]], start: T, flags: ArrayLike = True) -> T:
    """Repeat `state, flags = body(state, flags)` for as long as any flag is set, and give the last state."""

    def any_flag(loop: tuple[T, Array]) -> Array:
        _, flags = loop
        return flags.any()

    last, _ = while_loop(switch, any_flag, lambda loop: body(*loop), (start, jnp.asarray(flags)))
    return last


def only_if[T](needed: Array, change: Callable[[T, Array], T], x: T) -> T:
    """`change(x, needed)` if any run needs it, and else `x`.

    This is a loop that runs at most once, since under `vmap` both branches of a `cond` always run. XLA moves work
    out of a loop unless it depends on the loop's state, so `change` must compute from its arguments.
    """
    return while_any(None, lambda x, needed: (change(x, needed), jnp.zeros_like(needed)), x, needed)


class _Counted[T](NamedTuple):
    passes: Array
    state: T


def fori_loop[T](switch: Switch, count: Array | int, body: Callable[[T], T], start: T) -> T:
    """`body`, applied `count` times unless the switch ends that."""
    if switch is None:
        return lax.fori_loop(0, count, lambda _, state: varying(body(state)), varying(start))
    first = _Counted(jnp.array(0), start)
    return while_loop(
        switch, lambda at: at.passes < count, lambda at: _Counted(at.passes + 1, body(at.state)), first
    ).state


def scan_backward[T](switch: Switch, body: Callable[[T], tuple[T, PyTree]], last: T, length: int) -> PyTree:
    """The stacked outputs of `lax.scan` in reverse and without inputs, which the switch can end."""
    if switch is None:
        return lax.scan(lambda state, _: body(state), varying(last), length=length, reverse=True)[1]

    def earlier(later: tuple[Array, T, PyTree]) -> tuple[Array, T, PyTree]:
        time, state, outputs = later
        state, output = body(state)
        store = functools.partial(lax.dynamic_update_index_in_dim, index=time, axis=0)
        return time - 1, state, jax.tree.map(store, outputs, output)

    empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), jax.eval_shape(body, last)[1])
    *_, outputs = fori_loop(switch, length, earlier, (jnp.array(length - 1, jnp.uint32), last, empty))
    return outputs
