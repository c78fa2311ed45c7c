"""The XLA settings that programs need on a CPU. Only an outermost call can pass them."""

import os
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, get_opaque_trace_state

from mdpgrad.backend import machine

#: The entries of the largest argument of a tiny program.
_TINY = 3000


class Tuning(NamedTuple):
    #: Whether XLA may split work among threads. A sweep already keeps every core busy with a batch of its own.
    threads: bool = True
    #: LLVM's level of optimisation. 3 unrolls a loop over 32 runs into scalar code, where 2 vectorises it.
    level: int = 3
    #: Whether it runs only a few times in a job. For tiny arguments, optimising it would then never be repaid.
    seldom: bool = False


def _largest_argument(jaxpr: Jaxpr) -> int:
    return max((x.aval.size for x in jaxpr.invars), default=0)  # type: ignore[attr-defined]


def compiler_options(tuning: Tuning, jaxpr: Jaxpr) -> dict[str, Any] | None:
    if machine.on_accelerator():
        return None
    level = 0 if tuning.seldom and _largest_argument(jaxpr) <= _TINY else tuning.level
    options = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": level}
    # Splitting a program among compiler threads adds work, which pays only where cores are idle.
    options["xla_cpu_parallel_codegen_split_count"] = max(1, machine.cpu_cores() // 2)
    # The user's own tuning comes first.
    options = {name: value for name, value in options.items() if f"--{name}=" not in os.environ.get("XLA_FLAGS", "")}
    return options | ({} if tuning.threads else {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})


def skip_optimisation() -> None:
    """For a process whose programs each run for only a moment. XLA reads this before its first program."""
    if "--xla_backend_optimization_level=" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_optimization_level=0".strip()


with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def is_outermost() -> bool:
    """Whether no `jit`, `vmap` or `grad` is being traced, not even one that closes over every argument."""
    return get_opaque_trace_state() == _NO_TRACE


def is_debugged() -> bool:
    """Whether JAX has been told to run or to check programs one operation at a time, which only its `jit` does."""
    settings: Any = jax.config
    return settings.jax_disable_jit or settings.jax_debug_nans or settings.jax_debug_infs
