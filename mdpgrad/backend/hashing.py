"""Digests of text and arrays that are equal in every process. Checkpoints store them, so they never change."""

import hashlib
from collections.abc import Iterable

import jax
import numpy as np

from mdpgrad.backend.tracing import is_key

_MAX_LISTED_ELEMENTS = 16


def compute_digest(texts: Iterable[str]) -> str:
    """Return 32 hexadecimal digits of the SHA-256 hash of the concatenated `texts`."""
    state = hashlib.sha256()
    for text in texts:
        state.update(text.encode())
    return state.hexdigest()[:32]


def describe_array(value: np.ndarray | np.generic | jax.Array) -> str:
    """Return the elements of a short array as a list, or the dtype, shape and hash of a long one."""
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    if array.size <= _MAX_LISTED_ELEMENTS:
        return repr(array.tolist())
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:32]}"
