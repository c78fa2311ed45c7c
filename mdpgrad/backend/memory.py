"""How much memory is free."""

from typing import Any

import jax
import psutil

from mdpgrad.backend import cgroups
from mdpgrad.backend.errors import InputError


def free_on_host() -> int:
    return min([psutil.virtual_memory().available, *cgroups.read_available_bytes()])


def free_on(device: jax.Device) -> int:
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else free_on_host()


def planned_by(program: jax.stages.Compiled) -> int:
    """The device's memory that a call takes."""
    plan: Any = program.memory_analysis()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes if plan else 0


def require_memory(needed: float, what: str, advice: str) -> None:
    # Asking the system takes longer than a small sweep does.
    if needed > 1e8 and needed > (free := free_on_host()):
        raise InputError(f"{what} would take {needed / 1e9:,.1f} GB, and {free / 1e9:.1f} GB is free; {advice}")


def ran_out(error: BaseException) -> bool:
    """Return whether an allocation failed. A program that reads the failed one's result reports INTERNAL."""
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_from_xla and any(text in str(error) for text in ("RESOURCE_EXHAUSTED", "Out of memory"))
