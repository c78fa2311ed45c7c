"""Whether the mdpgrad that runs is the one in its files. Only then does a function's name tell what it computes."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path


def _stamps() -> Iterator[str]:
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        with contextlib.suppress(OSError):  # editors leave links that lead nowhere
            status = file.stat()
            yield f"{file} {status.st_size} {status.st_ctime_ns}"


#: Taken now, since a file that is edited later is not the code that runs. A zip archive has none.
FILES = list(_stamps())
_as_imported: list[tuple[object, dict[str, object]]] = []


def _contents(owner: object) -> dict[str, object]:
    """Without what Python itself adds later, such as submodules and `__annotations__`."""
    return {
        name: x for name, x in vars(owner).items() if callable(x) or not (name.startswith("__") or type(x) is type(sys))
    }


def note_as_imported() -> None:
    if _as_imported:  # the package is being reloaded
        return
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("mdpgrad.") and not hasattr(x, "__path__")]
    classes = {
        x
        for module in modules
        for x in vars(module).values()
        if isinstance(x, type) and x.__module__ == module.__name__
    }
    _as_imported.extend((owner, _contents(owner)) for owner in (*modules, *classes))


def is_as_in_its_files() -> bool:
    """False once a function, a constant or a method has been patched, or a module reloaded."""
    return bool(FILES and _as_imported) and all(
        len(now := _contents(owner)) == len(then) and all(now.get(name, now) is x for name, x in then.items())
        for owner, then in _as_imported
    )
