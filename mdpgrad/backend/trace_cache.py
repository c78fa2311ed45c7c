"""Bypassing JAX's caches of traces, which would hide an edit inside a jitted function, a loop body or a branch.

The caches are keyed by JAX's user contexts, so they are empty in a context with a new value. That value is called
the epoch. The package's own jitted functions are always traced in epoch 0, and so stay cached.
"""

import contextlib
import contextvars
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import jax

#: Each epoch leaves about 0.1 MB in JAX's caches, which have no size limit.
_EPOCHS_PER_EVICTION = 512
_epoch, _epoch_counter = jax.make_user_context(0), itertools.count(1)
#: Inside `share_epoch`, a list with the epoch that the next trace may reuse, if there is one.
_shared_epochs: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("shared_epochs", default=None)


def _create_epoch() -> int:
    """Return an unused epoch, and now and then evict the traces of JAX's own jitted functions, but not the user's."""
    if (epoch := next(_epoch_counter)) % _EPOCHS_PER_EVICTION == 0:
        jitted_type: Any = type(jax.jit(abs))
        for function in [x for x in gc.get_objects() if type(x) is jitted_type]:
            if (getattr(function, "__module__", None) or "").startswith("jax."):
                function.clear_cache()
    return epoch


def enter_default_epoch() -> contextlib.AbstractContextManager:
    return _epoch(0)


def enter_new_epoch() -> contextlib.AbstractContextManager:
    return _epoch(_create_epoch())


@contextlib.contextmanager
def share_epoch() -> Iterator[None]:
    """Let the traces of one public call share an epoch, so that `jax.numpy` is traced once for all its settings."""
    shared = _shared_epochs.get()
    token = _shared_epochs.set([] if shared is None else shared)
    try:
        yield
    finally:
        _shared_epochs.reset(token)


def enter_shared_epoch() -> contextlib.AbstractContextManager:
    """Return a context in which no earlier public call has cached a trace."""
    if (shared := _shared_epochs.get()) is None:
        return enter_new_epoch()
    if not shared:
        shared.append(_create_epoch())
    return _epoch(shared[0])


def discard_shared_epoch() -> None:
    """Give the next trace a new epoch, because JAX has cached the user's code in this one."""
    (_shared_epochs.get() or []).clear()
