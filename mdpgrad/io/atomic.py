"""Writing files without losing what was there."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mdpgrad.backend.errors import InputError

DRAFT_PREFIX = ".partial-"


def check_writable(path: Path, overwrite: bool) -> None:
    """Fail now, and not after the work, if `path` cannot be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; choose another name or ask to overwrite it")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as folder:
        draft = Path(folder) / path.name
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def unused_name(path: Path, *companions: str) -> Path:
    """`path`, or the first of name-2, name-3, ... that is free, with each of the suffixes `companions` too."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(
        candidate
        for candidate in itertools.chain([path], numbered)
        if not any(candidate.with_suffix(suffix).exists() for suffix in (candidate.suffix, *companions))
    )
