"""Compiling for an H100 on a machine that has none, and counting what the compiled program launches and moves."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

#: The card's published limits, in the form that XLA takes them.
_LIMITS = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_978_434_048,
    "cuda_compute_capability": "{ major: 9 }",
}
_TARGET = f"""
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _LIMITS.items())} }}
"""
#: Instructions that only name memory, or wait for it.
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_KERNEL |= {"async-done", "copy-done", "add-dependency", "after-all"}
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)


def compiled_for_h100(trace: Callable[[Any], jax.stages.Traced], arguments: Any) -> jax.stages.Compiled:
    """`trace` gets the shapes of the `arguments`, placed on the card."""
    card = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1").devices
    place = jax.NamedSharding(jax.sharding.Mesh(card, "card"), jax.P())

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        like = jax.typeof(x)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=place, weak_type=like.weak_type)

    return trace(jax.tree.map(placed, arguments)).lower().compile()


class Body(NamedTuple):
    """A program, or one pass of a loop or branch in it. A call to a library counts as one kernel."""

    #: The bytes of each kernel's operands and results, which overstates gathers and updates in place.
    own_kernels: dict[str, int]
    #: With their numbers of passes, or None where the card has to tell the host whether to go on.
    inner: "list[tuple[int | None, Body]]"

    @property
    def kernels(self) -> int:
        return len(self.own_kernels) + sum((passes or 1) * body.kernels for passes, body in self.inner)

    @property
    def bytes(self) -> int:
        return sum(self.own_kernels.values()) + sum((passes or 1) * body.bytes for passes, body in self.inner)

    @property
    def waits(self) -> int:
        return sum((passes is None) + body.waits for passes, body in self.inner)

    def largest_loop(self) -> "Body":
        return max(self.inner, key=lambda loop: (loop[0] or 1) * loop[1].kernels)[1]


def _bytes_of(shape: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(np.fromstring(sizes, int, sep=",").tolist()) for bits, sizes in arrays)


def counted(compiled: jax.stages.Compiled) -> Body:
    pieces = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", compiled.as_text() or "", re.MULTILINE | re.DOTALL)
    texts = {"entry" if is_entry else name: text for is_entry, name, text in pieces}

    def read(name: str) -> Body:
        instructions, body = _INSTRUCTION.findall(texts[name]), Body({}, [])
        sizes = {result: _bytes_of(shape) for result, shape, *_ in instructions}
        for result, shape, operation, operands, rest in instructions:
            if operation == "while":
                passes = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                body.inner.append((passes and int(passes[1]), read(re.findall(r"body=%([\w.-]+)", rest)[0])))
            elif operation == "call":
                body.inner.append((1, read(re.findall(r"to_apply=%([\w.-]+)", rest)[0])))
            elif operation == "conditional":
                branches = map(read, re.findall(r"%([\w.-]+)", re.split("control-predecessors|metadata", rest)[0]))
                body.inner.append((None, max(branches, key=lambda branch: branch.kernels)))
            elif operation not in _NO_KERNEL:
                read_in = sum(sizes[operand] for operand in set(re.findall(r"%([\w.-]+)", operands)))
                body.own_kernels[f"{result} {shape}"] = sizes[result] + read_in
        return body

    return read("entry")
