"""Sharing a sweep among the processes of `jax.distributed`. With one process nothing here does any work."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.hashing import compute_digest

_BYTES_PER_GATHER = 2**26
#: Between two waits Python sees Ctrl-C.
_POLLING_MILLISECONDS = 2000
_exchanges = itertools.count()


def is_leader() -> bool:
    return jax.process_index() == 0


def own_share(n_runs: int) -> np.ndarray:
    """Whether each run is this process's."""
    return np.arange(n_runs) * jax.process_count() // n_runs == jax.process_index()


def join_launched_job() -> None:
    """Connect to the other tasks of a SLURM or MPI job."""
    # JAX would otherwise catch SIGTERM, for a program that polls for it. A checkpoint is whole at any moment.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        advice = "start one task for each GPU with srun or mpirun, or omit the option"
        raise InputError(f"--distributed cannot join a SLURM or MPI job ({error}); {advice}") from None


def _exchanged(message: str) -> list[str]:
    """Every process's message, however long it takes to come.

    A collective would give up on a late process, after 30 s the first time. One that has died still ends the job.
    """
    from jax._src.distributed import global_state  # JAX has no public access to its key-value store

    client: Any = global_state.client
    number = next(_exchanges)
    client.key_value_set(f"mdpgrad/{number}/{jax.process_index()}", message)

    def message_of(process: int) -> str:
        while True:
            try:
                return client.blocking_key_value_get(f"mdpgrad/{number}/{process}", _POLLING_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise

    return list(map(message_of, range(jax.process_count())))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait for all processes at the end of the block, and fail on all if it failed on any."""
    if jax.process_count() == 1:
        yield
        return
    try:
        yield
    except Exception:
        _exchanged("failed")
        raise
    if "failed" in (outcomes := _exchanged("done")):
        raise InputError(f"the sweep failed on process {outcomes.index('failed')}; see the error there")


def require_same_everywhere(identity: dict[str, str]) -> None:
    if jax.process_count() == 1:
        return
    own = {name: compute_digest([text]) for name, text in identity.items()}
    for other in map(json.loads, _exchanged(json.dumps(own))):
        if differing := [name for name in own | other if own.get(name) != other.get(name)]:
            raise InputError(f"every process must make the same call, but {differing[0]} differs")


def gather(arrays: Iterable[np.ndarray], is_own: np.ndarray) -> None:
    """Fill in, in place, the rows that other processes computed. All must have just been `together`."""
    if jax.process_count() == 1:
        return
    owned = [np.flatnonzero(flags) for flags in process_allgather(is_own)]
    for array in arrays:
        piece = max(1, _BYTES_PER_GATHER // max(1, array[0].nbytes * len(owned)))
        for start in range(0, max(map(len, owned)), piece):
            rows = [numbers[start : start + piece] for numbers in owned]
            outgoing = np.zeros((max(map(len, rows)), *array.shape[1:]), array.dtype)
            outgoing[: len(rows[jax.process_index()])] = array[rows[jax.process_index()]]
            for numbers, incoming in zip(rows, process_allgather(outgoing), strict=True):
                array[numbers] = incoming[: len(numbers)]
