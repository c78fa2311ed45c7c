"""What the code runs on."""

import functools
import os

import jax

from mdpgrad.backend import cgroups

_default_backend = functools.cache(jax.default_backend)


def platform() -> str:
    """Of the device that runs the work, which `jax.default_device` sets for a thread."""
    device = jax.default_device.value
    return _default_backend() if device is None else str(getattr(device, "platform", device))


def on_accelerator() -> bool:
    """Every choice that differs between a CPU and a GPU asks this, so tests can force the GPU's."""
    return platform() != "cpu"


@functools.cache
def has_several_devices() -> bool:
    return jax.device_count() > 1


def allows_choice_of_device() -> bool:
    """A machine with a GPU has a CPU device too."""
    return has_several_devices() or _default_backend() != "cpu"


def is_usual(device: jax.Device | None = None) -> bool:
    """Whether the device, or else the one that runs the work, is of the kind that JAX prefers here."""
    return (platform() if device is None else device.platform) == _default_backend()


@functools.cache
def _read_core_quotas() -> tuple[int, ...]:
    return tuple(cgroups.read_core_quotas())


def cpu_cores() -> int:
    """Return the number of cores that this process may use, by its affinity and its cgroups' quotas."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *_read_core_quotas()])
