"""Slow imports that can wait until Python has nothing to do but wait for XLA."""

import contextlib
import gc
import importlib
from collections.abc import Iterator

_expected: dict[str, None] = {}


def expect(*modules: str) -> None:
    _expected.update(dict.fromkeys(modules))


def import_expected() -> None:
    for module in list(_expected):
        _expected.pop(module, None)
        with without_collections():
            importlib.import_module(module)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Imports and traces make many objects that last, and Python would search them all for garbage several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
