"""Compiled programs on disk, so that a later process need neither trace nor compile them.

JAX's own cache is one setting for the whole process, and would keep the user's other programs too. This keeps only
ours, as JAX serialises them. Whatever goes wrong here, the program is simply compiled.
"""

import contextlib
import copyreg
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental.layout import Layout
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.tree_util import PyTreeDef

from mdpgrad.backend import machine, own_code
from mdpgrad.backend.hashing import compute_digest

#: Beyond this size, the programs that were used longest ago are deleted.
MOST_BYTES = 256 * 2**20
_CHECKSUM_BYTES = 32
_loading = threading.Lock()
# JAX compares this object by identity. With a copy of it, a loaded program's results would have types of their own.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))  # type: ignore[arg-type, return-value]


@functools.cache
def _platform() -> str:
    """The code that makes programs, and the processor whose instructions they hold."""
    from jaxlib.xla_client import get_topology_for_devices

    device = jax.devices()[0]
    versions = [sys.version, jax.__version__, jaxlib.__version__, np.__version__, device.client.platform_version]
    features = [get_topology_for_devices([device]).fingerprint(), np.show_config("dicts")["SIMD Extensions"]]
    return compute_digest(map(repr, [*own_code.FILES, *versions, device.device_kind, *features]))


def folder() -> Path | None:
    """None if the user has turned the cache off or has one of their own, or if a program could name other devices."""
    settings = jax.config.values
    is_off = os.environ.get("MDPGRAD_NO_CACHE", "0") not in ("", "0") or not settings["jax_enable_compilation_cache"]
    if is_off or settings["jax_compilation_cache_dir"] or machine.has_several_devices():
        return None
    with contextlib.suppress(OSError, RuntimeError):
        path = platformdirs.user_cache_path("mdpgrad", appauthor=False) / "programs"
        path.mkdir(0o700, parents=True, exist_ok=True)
        # Loading a program runs it, so nobody else may have been able to write one.
        status = path.stat()
        if os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o077):
            return path
    return None


def place_of(description: str) -> Path | None:
    """The file for the program that `description` tells from all others, under the present settings."""
    with contextlib.suppress(Exception):
        if path := folder():
            settings = repr(sorted(jax.config.values.items())), os.environ.get("XLA_FLAGS", "")
            return path / f"{compute_digest([_platform(), *settings, description])}.program"
    return None


def _checksum(place: Path, content: bytes) -> bytes:
    return hashlib.sha256(place.name.encode() + content).digest()


@contextlib.contextmanager
def _without_xla_logs() -> Iterator[None]:
    """On some Intel processors XLA logs errors for hints such as +prefer-no-gather, which it takes for features."""
    from jaxlib.utils import absl_set_min_log_level  # type: ignore[import-not-found]

    if jax.config.values["jax_logging_level"] not in (None, "NOTSET"):
        yield
        return
    with _loading:
        absl_set_min_log_level(3)
        try:
            yield
        finally:
            absl_set_min_log_level(int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", 1)))


def read_entry(path: Path | None) -> Any:
    """Return what `write_entry` stored at `path`, or None if that is missing or corrupt."""
    if path is None:
        return None
    with contextlib.suppress(Exception):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, content := stored[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                path.touch()
            return pickle.loads(content)
    return None


def write_entry(path: Path | None, entry: object) -> None:
    """Other processes see the complete file or none."""
    if path is None:
        return
    with contextlib.suppress(Exception):
        if len(content := pickle.dumps(entry)) > MOST_BYTES / 8:
            return
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".draft", delete=False) as draft:
            draft.write(_checksum(path, content) + content)
        os.replace(draft.name, path)
    _make_room(path.parent)


def load(place: Path | None, inputs: PyTreeDef, outputs: PyTreeDef | None) -> jax.stages.Compiled | None:
    """`outputs` is None if the file has them."""
    if (entry := read_entry(place)) is None:
        return None
    with contextlib.suppress(Exception):
        executable, stored_outputs = entry
        if b"lapack_" in executable:
            # JAX links LAPACK when it lowers a call to it, and not when it loads one.
            jax.jit(jax.lax.linalg.lu).lower(np.eye(2, dtype=np.float32))
        with _without_xla_logs():
            compiled = deserialize_and_load(executable, inputs, stored_outputs if outputs is None else outputs)
        types = compiled._executable.out_avals  # type: ignore[attr-defined]
        if all(x == jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in types):
            return compiled
    return None


def save(place: Path | None, compiled: jax.stages.Compiled, with_outputs: bool) -> None:
    if place is None:
        return
    with contextlib.suppress(Exception):
        executable, _, outputs = serialize(compiled)
        write_entry(place, (executable, outputs if with_outputs else None))


def _make_room(path: Path) -> None:
    files, size = [], 0
    for file in (*path.glob("*.program"), *path.glob("*.draft")):
        with contextlib.suppress(OSError):  # another process may have deleted it
            files.append((file.stat(), file))
    for status, file in sorted(files, key=lambda each: -each[0].st_mtime):
        size += status.st_size
        if size > MOST_BYTES:
            with contextlib.suppress(OSError):
                file.unlink()
