"""A sweep's results as NetCDF files."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jaxlib
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.version import __version__
from mdpgrad.io.atomic import atomic, check_writable

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1


def provenance(settings: dict[str, str], devices: list[jax.Device]) -> dict[str, str | int]:
    """The attributes of a sweep's Dataset."""
    return {
        "mdpgrad_format_version": FORMAT_VERSION,
        "settings": json.dumps(settings),
        "mdpgrad_version": __version__,
        "jax_version": jax.__version__,
        "jaxlib_version": jaxlib.__version__,
        "numpy_version": np.__version__,
        "device": ", ".join(sorted({device.device_kind for device in devices})),
        "n_devices": len(devices) * jax.process_count(),
    }


def save_results(runs: "xarray.Dataset", path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a sweep's Dataset as NetCDF. The file appears whole or not at all, and plain xarray opens it.

    Examples:
        >>> import tempfile
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> runs = mg.sweep(bandit, steps=5, step_size=[0.1, 1], seed=range(3))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mg.save_results(runs, f"{folder}/runs.nc")
        ...     mg.load_results(f"{folder}/runs.nc").equals(runs)
        True
    """
    path = Path(path).expanduser()
    check_writable(path, overwrite)
    # HDF5 locks a path with flock, which some network file systems lack, and crashes if a write to a file object fails.
    content = runs.assign_attrs(mdpgrad_format_version=FORMAT_VERSION).to_netcdf(engine="h5netcdf")
    with atomic(path) as draft:
        draft.write_bytes(content)


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read results that `save_results` or `sweep(out=...)` wrote, into memory.

    Examples:
        >>> import tempfile
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = mg.sweep(bandit, steps=5, step_size=[0.1, 1], seed=range(3), out=f"{folder}/runs.nc")
        ...     mg.load_results(f"{folder}/runs.nc").step_size.values.tolist()
        [0.1, 1.0]
    """
    import xarray

    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            runs = xarray.load_dataset(file, engine="h5netcdf")
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a whole NetCDF file: {error}") from None
    version = runs.attrs.get("mdpgrad_format_version")
    if version is None:
        raise InputError(f"{path} does not hold results of mdpgrad; open it with xarray")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has results format {version}; upgrade mdpgrad to read it")
    return runs
