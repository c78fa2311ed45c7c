"""Whose checkpoint a folder is, and holding it for one sweep at a time."""

import contextlib
import functools
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import jax

from mdpgrad.backend import machine
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.hashing import compute_digest
from mdpgrad.driver.recording import Even, Logarithmic, Recording
from mdpgrad.io.atomic import DRAFT_PREFIX, atomic
from mdpgrad.sweeps import hosts
from mdpgrad.sweeps.format_1 import MAY_HOLD_CODE, without_code
from mdpgrad.sweeps.identity import Identity, SweepFingerprint, parse_seed_count

FORMAT_VERSION = 3
_MAY_GROW = {
    "seed": " (a sequence of seeds may go on with more)",
    "record_every": " (to change the steps, pass the earlier record_every)",
}
_MANIFEST, _LOCK, _LOCK_FILE = "manifest.json", "lock", "lock-of-first-manifest"
#: Seconds after which the job that was writing a first manifest must have been killed.
_LONGEST_START = 60
#: What file managers and notebooks leave in a folder.
_LITTER = (".DS_Store", "._", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini")


@functools.cache
def _own_sources() -> str:
    return compute_digest(path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def _describe_libraries() -> str:
    """A user's trace includes the library code that it calls, so digests compare only while this text is equal."""
    versions = f"jax {jax.__version__} on {machine.platform()}, optax {metadata.version('optax')}"
    return f"{versions}, mdpgrad {_own_sources()}"


def _compute_comparable_fingerprint(identity: Identity, saved: dict[str, str]) -> SweepFingerprint:
    """Return this sweep's fingerprint without the seeds that it adds to the `saved` settings, and with their steps."""
    seed_count = parse_seed_count(str(saved.get("seed")))
    has_more_seeds = seed_count is not None and seed_count < (parse_seed_count(identity.settings["seed"]) or 0)
    fingerprint = identity.compute_fingerprint(seed_count) if has_more_seeds else identity.compute_fingerprint()
    settings = dict(fingerprint.settings)
    steps, every = ([str(each.get(name)) for each in (saved, settings)] for name in ("steps", "record_every"))
    if steps[0].isdigit():
        settings["steps"] = steps[0]
        # If record_every is at least the number of steps, the records are the first step and the last.
        if all(x.isdigit() and int(x) >= min(map(int, steps)) for x in every):
            settings["record_every"] = every[0]
    return fingerprint._replace(settings=settings)


def _find_unverified_arguments(directory: Path, identity: Identity) -> list[str] | None:
    """Return the arguments that the manifest cannot prove equal, or None if there is no checkpoint yet.

    Raises:
        InputError: if the manifest proves that the checkpoint belongs to another sweep.
    """
    path = directory / _MANIFEST
    if not path.exists():
        harmless = (_LOCK, DRAFT_PREFIX, *_LITTER)
        if directory.is_file() or any(not x.name.startswith(harmless) for x in directory.glob("*")):
            raise InputError(f"{directory} exists and is not a checkpoint; give a new or empty directory")
        return None
    try:
        manifest = json.loads(path.read_text())
        version, settings, code = manifest["format_version"], dict(manifest["sweep"]), dict(manifest.get("code", {}))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not the manifest of a checkpoint") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{directory} has checkpoint format {version}; upgrade mdpgrad to resume it")
    if version > 1 and manifest.pop("check", None) != compute_digest([json.dumps(manifest)]):
        raise InputError(f"{path} is damaged, so the checkpoint cannot be used; give a new directory")
    settings.setdefault("criterion", repr("discounted"))  # format 1 had no other
    current, libraries = _compute_comparable_fingerprint(identity, settings), str(manifest.get("libraries"))
    if libraries == _describe_libraries():
        unverified = list(current.opaque_arguments)
        changes = {x: f"{x} was other code" for x in current.code | code if code.get(x) != current.code.get(x)}
    else:
        # A function such as optax.adam is identified by its name, and so by the version of optax.
        has_other_optax = identity.uses_optax and f"optax {metadata.version('optax')}," not in libraries
        unverified, changes = [*current.code, *code, *["method"] * has_other_optax], {}
    if version < 3:
        # These formats stored neither. Only traced code reads `terminal`, and that is replayed.
        settings |= {name: current.settings[name] for name in ("dtype", "terminal")}
        unverified.append("dtype")
    for name, text in current.settings.items():
        if (saved_text := str(settings.get(name))) == text:
            continue
        if version == 1 and name in MAY_HOLD_CODE and without_code(saved_text) == without_code(text):
            unverified.append(name)
        else:
            text = identity.compute_fingerprint().settings[name]
            changes[name] = f"{name} was {saved_text:.300}, now {text:.300}{_MAY_GROW.get(name, '')}"
    if changes:
        raise InputError(f"{directory} is the checkpoint of another sweep: {'; '.join(changes.values())}")
    return list(dict.fromkeys(unverified))


def sweep_of_format_1(folder: Path) -> dict[str, dict]:
    """Batches of format 1 do not say how many seeds and steps their sweep had, so the manifest goes on saying it."""
    manifest = json.loads((folder / _MANIFEST).read_text())
    if manifest["format_version"] == 1:
        settings = manifest["sweep"]
        return {"format_1": {"n_seeds": parse_seed_count(settings["seed"]), "steps": int(settings["steps"])}}
    return {name: entry for name, entry in manifest.items() if name == "format_1"}


def read_recording(directory: Path, steps: int) -> Recording:
    """Return the recording of the saved runs that belong to a sweep with this many `steps`."""
    every = json.loads((directory / _MANIFEST).read_text())["sweep"]["record_every"]
    return Even(steps, int(every)) if every.isdigit() else Logarithmic(steps)


def _has_locks(folder: Path) -> bool:
    """Some file systems of clusters have none."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=_LOCK) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextlib.contextmanager
def claimed(folder: Path, identity: Identity, verify: Callable[[list[str]], None]) -> Iterator[None]:
    """Hold the folder for this sweep. The system drops the lock if the process dies.

    Without locks two sweeps can share it, but only if they are the same, and so write the same numbers.
    `verify` gets the arguments that the manifest cannot prove equal, and raises if the saved runs differ.
    """
    import filelock

    def adopt() -> None:
        if unverified := _find_unverified_arguments(folder, identity):
            verify(unverified)
        settings, code, _ = identity.compute_fingerprint()
        manifest = {"format_version": FORMAT_VERSION, "sweep": settings, "code": code}
        if unverified is not None:
            manifest |= sweep_of_format_1(folder)
            saved = json.loads((folder / _MANIFEST).read_text())["sweep"]
            if int(saved["steps"]) > int(identity.settings["steps"]):  # the longest sweep sets the records' steps
                manifest["sweep"] = settings | {name: saved[name] for name in ("steps", "record_every")}
        manifest["libraries"] = _describe_libraries()
        text = json.dumps(manifest | {"check": compute_digest([json.dumps(manifest)])}, indent=1)
        if unverified is None or (folder / _MANIFEST).read_text() != text:
            with atomic(folder / _MANIFEST) as draft:
                draft.write_text(text)

    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_leader():
                _find_unverified_arguments(folder, identity)
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    if has_locks := _has_locks(folder):
                        stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
                    # A file that stands for a lock would outlast a killed job, so it guards only the first manifest.
                    is_safe = has_locks or (folder / _MANIFEST).exists()
                    with contextlib.suppress(FileNotFoundError):
                        if time.time() - (folder / _LOCK_FILE).stat().st_mtime > _LONGEST_START:
                            (folder / _LOCK_FILE).unlink()
                    with contextlib.nullcontext() if is_safe else filelock.SoftFileLock(folder / _LOCK_FILE, timeout=0):
                        adopt()
                except filelock.Timeout:
                    raise InputError(f"another sweep is using the checkpoint {folder}") from None
                except OSError as error:
                    raise InputError(f"cannot write the checkpoint {folder}: {error.strerror}") from None
                for abandoned in folder.glob(f"{DRAFT_PREFIX}*") if has_locks else ():
                    shutil.rmtree(abandoned)
        with hosts.together():
            if _find_unverified_arguments(folder, identity) is None:
                raise InputError(f"the checkpoint {folder} must be on a file system that all processes share")
        yield
