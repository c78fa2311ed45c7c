"""The fused compiler against XLA and mpmath, on the CPU, on emulated GPU threads, and on a GPU if there is one."""

import functools
import gc
import re
import sys
import weakref

import jax
import jax.numpy as jnp
import jax.scipy.special
import mpmath
import numpy as np
import pytest
from emulated_gpu import EMULATED_TARGETS
from jax import lax

from mdpgrad.backend.stacking import Stacked
from mdpgrad.compiler import parse
from mdpgrad.compiler.cpu import CpuTarget
from mdpgrad.compiler.elementwise import OPERAND_KINDS
from mdpgrad.compiler.fused_map import find_kernel
from mdpgrad.compiler.gpu import GpuTarget
from mdpgrad.compiler.graph import UnsupportedError
from mdpgrad.compiler.kernel import build_graph

TARGETS = {"cpu": CpuTarget.from_host(), "sequential cpu": CpuTarget.from_host(is_sequential=True)}
TARGETS |= EMULATED_TARGETS if sys.platform == "linux" else {}
TARGETS |= {"gpu": GpuTarget.from_device(0)} if jax.default_backend() == "gpu" else {}
#: Elementwise code does not depend on the size of a group.
SCALAR_TARGETS = [name for name in TARGETS if name not in ("sequential cpu", "emulated group", "emulated workspace")]
H100 = GpuTarget(90, 232_448, 132)


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def run_fused(function, target, batched, shared=()):
    """Return `function(*batched, *shared)` for each run. Runs are the first axis of `batched` and of the results."""
    count, multiple = len(batched[0]), TARGETS[target].run_multiple
    runs = np.arange(-(-count // multiple) * multiple) % count
    kernel, leaves = find_kernel(
        function, (*(Stacked(np.moveaxis(x[runs], 0, -1)) for x in batched), *shared), TARGETS[target]
    )
    return [np.moveaxis(np.asarray(x), -1, 0)[:count] for x in jax.tree.leaves(kernel(leaves, len(runs)))]


def run_xla(function, batched, shared=()):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.leaves(jax.jit(lambda x, y: lax.map(lambda z: function(*z, *y), x))(batched, shared))


def assert_equal_results(actual, expected, names=None, ulps=8, scale=0):
    """Floats may differ by `ulps` of their own size plus `scale`."""
    for name, x, y in zip(names or range(len(actual)), actual, expected, strict=True):
        assert x.dtype == y.dtype, name
        tolerance = ulps * np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0
        if tolerance:
            np.testing.assert_allclose(x, y, tolerance, tolerance * scale + np.finfo(x.dtype).tiny, err_msg=str(name))
        else:
            np.testing.assert_array_equal(x, y, err_msg=str(name))


def list_edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array(
            [info.min, info.min + 1, info.max, 0, 1, 2, 7, info.bits - 1, info.bits, *[-1, -7] * (info.min < 0)], dtype
        )
    info = np.finfo(dtype)
    positive = np.array(
        [0, 4 * info.tiny, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 80, 200, 2.0**31, 2.0**63, info.max / 4, np.inf], dtype
    )
    return np.concatenate([positive, -positive, np.array([np.nan], dtype)])


def convert_to_each_dtype(x, y):
    return [
        x.astype(dtype)
        for dtype in ("bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64")
    ]


def bitcast_to_other_kind(x, y):
    return lax.bitcast_convert_type(x, f"{'i' if x.dtype.kind == 'u' else 'u'}{x.dtype.itemsize}")


def take_first(function):
    return lambda x, y: function(x)


UNARY_FLOAT = "exp expm1 log log1p sqrt rsqrt cbrt tanh sin cos tan floor ceil round is_finite logistic"
#: The kinds of dtype that each function of two operands is tested with.
ELEMENTWISE = {
    **{name: ("f", take_first(getattr(lax, name))) for name in UNARY_FLOAT.split()},
    **{name: ("f", getattr(lax, name)) for name in ("pow", "atan2")},
    **{name: ("fi", take_first(getattr(lax, name))) for name in ("abs", "sign")},
    **{name: ("fiu", getattr(lax, name)) for name in ("add", "sub", "mul", "div", "rem")},
    **{name: ("fiub", getattr(lax, name)) for name in ("max", "min", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: ("iub", getattr(lax, name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{name: ("iu", getattr(lax, name)) for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")},
    **{name: ("iu", take_first(getattr(lax, name))) for name in ("population_count", "clz")},
    "neg": ("fiu", take_first(lax.neg)),
    "not": ("iub", take_first(lax.bitwise_not)),
    "clamp": ("fiu", lambda x, y: lax.clamp(y, x, jnp.asarray(2, x.dtype))),
    "select": ("fiub", lambda x, y: lax.select(x > y, x, y)),
    "convert": ("fiub", convert_to_each_dtype),
    "bitcast": ("fiu", bitcast_to_other_kind),
    "round to even": ("f", take_first(jnp.round)),
    "reduce_precision": (
        "f",
        lambda x, y: [lax.reduce_precision(x, *bits) for bits in ((11, 0), (8, 7), (5, 10), (8, 23))],
    ),
    "total order": ("f", lambda x, y: lax.top_k(jnp.stack([x, y]), 1)[1][0]),
}
DTYPES = ["float64", "float32", "int64", "int32", "int8", "uint64", "uint32", "uint8", "bool"]


def apply_elementwise(x, y):
    return {name: function(x, y) for name, (kinds, function) in ELEMENTWISE.items() if x.dtype.kind in kinds}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", SCALAR_TARGETS)
def test_elementwise_operations_match_xla_at_edge_values(target, dtype):
    values = list_edge_values(np.dtype(dtype))
    pairs = [x.ravel() for x in np.meshgrid(values, values)]
    names = [
        jax.tree_util.keystr(path)
        for path, _ in jax.tree.leaves_with_path(jax.eval_shape(apply_elementwise, values[0], values[0]))
    ]
    assert_equal_results(run_fused(apply_elementwise, target, pairs), run_xla(apply_elementwise, pairs), names)


def test_cpu_flushes_subnormal_numbers_only_inside_kernel():
    x = np.array([1e-160, 1e-310])
    square, is_zero = run_fused(lambda x: (x * x, x == 0), "cpu", [x])
    assert (square.tolist(), is_zero.tolist()) == ([0, 0], [False, True])
    assert x[0] * x[0] > 0


def sample_signed(generator, low, high):
    return generator.choice([-1, 1], 300) * np.exp2(generator.uniform(low, high, 300))


def sample_power(generator):
    x = np.concatenate([abs(sample_signed(generator, -300, 300)), generator.uniform(0.6, 1.5, 300)])
    return x, generator.uniform(-700, 700, 600) / np.log(x)


def sample_angle(generator):
    near_multiples = np.pi / 2 * generator.integers(1, 10**6, 100)
    return (
        np.concatenate(
            [
                sample_signed(generator, -30, 5),
                sample_signed(generator, 5, 1023),
                near_multiples,
                [6381956970095103 * 2.0**797],
            ]
        ),
    )


#: The function, its oracle, and a sampler of its arguments.
ELEMENTARY = {
    "exp": (lax.exp, mpmath.exp, lambda x: [np.append(x.uniform(-708, 709.7, 300), sample_signed(x, -60, 2))]),
    "expm1": (lax.expm1, mpmath.expm1, lambda x: [np.append(x.uniform(-2, 2, 300), sample_signed(x, -60, 9))]),
    "log": (
        lax.log,
        mpmath.log,
        lambda x: [np.append(abs(sample_signed(x, -1022, 1023)), 1 + sample_signed(x, -52, -1))],
    ),
    "log1p": (lax.log1p, mpmath.log1p, lambda x: [np.append(abs(sample_signed(x, -2, 70)), sample_signed(x, -70, 0))]),
    "tanh": (lax.tanh, mpmath.tanh, lambda x: [np.append(x.uniform(-2, 2, 300), sample_signed(x, -40, 6))]),
    "cbrt": (lax.cbrt, lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), lambda x: [sample_signed(x, -1022, 1023)]),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mpmath.sqrt(x), lambda x: [abs(sample_signed(x, -1022, 1023))]),
    "pow": (lax.pow, mpmath.power, sample_power),
    "sin": (lax.sin, mpmath.sin, sample_angle),
    "cos": (lax.cos, mpmath.cos, sample_angle),
    "tan": (lax.tan, mpmath.tan, sample_angle),
    "atan2": (
        lax.atan2,
        mpmath.atan2,
        lambda x: [np.append(sample_signed(x, -2, 2), sample_signed(x, -400, 400)) for _ in "yx"],
    ),
}


@pytest.mark.parametrize("name", ELEMENTARY)
@pytest.mark.parametrize("target", SCALAR_TARGETS)
def test_elementary_functions_are_within_2_ulps(target, name):
    function, oracle, sample = ELEMENTARY[name]
    arguments = sample(np.random.default_rng(0))
    (actual,) = run_fused(function, target, arguments)
    with mpmath.workprec(1300 if sample is sample_angle else 200):
        errors = [
            abs(mpmath.mpf(y) - oracle(*map(mpmath.mpf, x))) / np.spacing(abs(y))
            for *x, y in zip(*arguments, actual, strict=True)
        ]
    assert max(errors) <= 2


@pytest.mark.parametrize("target", [name for name in SCALAR_TARGETS if name != "cpu"])
def test_gpu_computes_with_subnormal_numbers(target):
    x = np.array([5e-324, 3e-310])
    logarithm, roundtrip = run_fused(lambda x, y: (jnp.log(x), jnp.exp(y)), target, [x, np.log(x)])
    np.testing.assert_allclose([logarithm, roundtrip], [np.log(x), x], rtol=1e-13)


def draw_random_numbers(x, i):
    key = jax.random.fold_in(jax.random.key(3), i[0])
    first, second = jax.random.split(key)
    discrete = jax.random.categorical(first, x), jax.random.randint(second, (3,), 0, 9), jax.random.permutation(key, 5)
    return (
        *discrete,
        jax.random.normal(first, (2, 3)),
        jax.random.uniform(second, (5,), jnp.float32),
        jax.random.gamma(key, 2.0),
    )


def swap_in_loop(x, i):
    return lax.fori_loop(0, 3, lambda _, c: (c[1], c[0] + 1, c[2].T, c[3][::-1] * 2, c[0]), (x, 2 * x, x[:4], x, x))


def nest_loops(x, i):
    def update_row(row, table):
        return lax.while_loop(lambda y: y[row].sum() < 6, lambda y: y.at[row].add(abs(y[row - 1]) + 0.5), table)

    return lax.fori_loop(0, i[0] % 4, update_row, x)


def switch_branches(x, i):
    branches = [lambda y: (y, x), lambda y: (y.at[1].set(x[0]), y * x), lambda y: (jnp.sin(y), x[::-1])]
    return (
        lax.switch(i[0], branches, x + 1),
        lax.switch(i[1], branches[1:], x),
        lax.cond(x[0, 0] > 0, lambda: x, lambda: 2 * x),
    )


#: Functions of `x`, which is `[5, 4]` floats, and `i`, which is 3 integers that may be out of bounds.
STRUCTURED = {
    "views": lambda x, i: (
        x.T,
        x[::-1, 1::2],
        x[3:0:-2],
        x[:, None] * x[None],
        x.reshape(2, 10)[1],
        x.ravel()[3:9],
        x[:0],
    ),
    "flat": lambda x, i: (
        jnp.exp(x.ravel() * 2).reshape(4, 5),
        abs(x.ravel()).max(),
        x.ravel() + x.T.ravel(),
        (x * x).sum(),
    ),
    "constants": lambda x, i: (
        x * np.arange(20.0).reshape(5, 4),
        (x > 0) & (np.arange(4) % 3 == 0),
        jnp.asarray(np.arange(7) ** 2)[i],
        jnp.eye(3),
        1.0,
        x,
    ),
    "concatenate": lambda x, i: (
        jnp.concatenate([x, x[:2] * 2, x[:0]]),
        jnp.stack([x[0], x[1]], 1),
        jnp.append(i, 7),
        jnp.tile(x, (2, 1)),
    ),
    "pad": lambda x, i: [
        lax.pad(x, x[0, 0], y) for y in ([(1, 2, 0), (0, 0, 2)], [(-2, 1, 1), (-1, -1, 0)], [(-5, 2, 0), (0, 0, 0)])
    ],
    "dynamic slices": lambda x, i: (
        lax.dynamic_slice(x, i[:2], (2, 3), allow_negative_indices=False),
        lax.dynamic_update_slice(x, x[:2, 1:] * 2, i[1:]),
        lax.dynamic_update_slice(x + 1, (x + 1)[2:], (i[0].astype(jnp.uint8), jnp.uint8(0))),
    ),
    "gather": lambda x, i: (
        x[i],
        x[i, i[::-1]],
        x.at[:, i].get(mode="fill"),
        jnp.take_along_axis(x[:3], i[:, None], 1),
        jnp.exp(x)[i[0], i[1]],
        (x > 0)[i],
    ),
    "scatter": lambda x, i: (
        x.at[i].add(x[:3]),
        x.at[i, i[::-1]].max(0.5),
        x.at[:, i[0]].set(x[:, 0] * 2),
        x.at[i].multiply(2.0, mode="clip"),
        jax.vmap(lambda row, k: row.at[k].add(1))(x[:3], i),
        jnp.zeros(1).at[i].add(1),
        (x > 0).at[i].set(True),
        lax.scatter_add(x, i[:, None], x[:3, :2], lax.ScatterDimensionNumbers((1,), (0,), (1,)), mode="drop"),
    ),
    "reduce": lambda x, i: (
        x.sum(0),
        x.max(1),
        x.prod(),
        x.argmax(1),
        x.T.argmin(1),
        (x > 0).all(0),
        (x > 2).any(),
        x[:0].sum(0),
        lax.reduce(x, 1.0, lax.max, (0, 1)),
    ),
    "long reduce": lambda x, i: (
        (y := jnp.outer(x.ravel(), jnp.arange(19.0))).sum(0),
        y.min(1),
        y.argmax(0),
        y.sum(),
        y.reshape(2, 10, 19).sum((0, 2)),
    ),
    "dot": lambda x, i: (
        x @ x.T,
        x.T @ x[:, 0],
        jnp.einsum("ab,ac,ab->bca", x, x, x),
        i @ i,
        jnp.dot(x.astype("float32"), x.T.astype("float32"), precision="highest", preferred_element_type=float),
    ),
    "cumulative": lambda x, i: (
        x.cumsum(0),
        x.cumprod(1),
        lax.cummax(x, 0, reverse=True),
        lax.cummin(i),
        lax.cumsum(x[0], reverse=True),
        x[:1].cumsum(0),
    ),
    "sort": lambda x, i: (
        jnp.sort(x, 0),
        jnp.argsort(x.round()),
        jnp.sort(jnp.where(x > 1, jnp.nan, x), descending=True),
        lax.top_k(x, 2),
        lax.sort((i % 2, x[0, :3]), num_keys=2),
        jnp.searchsorted(jnp.sort(x[0]), x[1]),
        jnp.median(x),
    ),
    "special": lambda x, i: [
        f(abs(x) + 0.1)
        for f in (lax.erf, lax.lgamma, lax.digamma, jnp.sinh, jnp.arctan, jax.nn.softplus, jax.scipy.special.entr)
    ],
    "random": draw_random_numbers,
    "scan": lambda x, i: lax.scan(
        lambda c, row: (c / 2 + row, (c, row.sum())), x[0], lax.optimization_barrier(x), reverse=True
    ),
    "empty": lambda x, i: lax.fori_loop(0, 5, lambda k, y: y.at[k].set(x[k] + k), lax.empty((5, 4), float)),
    "swap": swap_in_loop,
    "nested loops": nest_loops,
    "branches": switch_branches,
}


def sample_arguments(seed, run_count=6):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(run_count, 5, 4)), generator.integers(-7, 8, (run_count, 3))


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.parametrize("target", TARGETS)
def test_structured_operations_match_xla(target, name):
    function, (x, i) = STRUCTURED[name], sample_arguments(0)
    assert_equal_results(run_fused(function, target, [x, i]), run_xla(function, [x, i]), ulps=64, scale=20)


@pytest.mark.parametrize("name", ["dynamic slices", "gather", "scatter", "nested loops", "branches"])
@pytest.mark.parametrize("target", TARGETS)
def test_shared_arguments_match_xla(target, name):
    def apply_to_shared(x, i, shared_x, shared_i):
        return STRUCTURED[name](x, shared_i), STRUCTURED[name](shared_x, i), STRUCTURED[name](shared_x, shared_i)

    batched, shared = sample_arguments(1), (sample_arguments(2)[0][0], np.array([2, 0, 2]))
    assert_equal_results(
        run_fused(apply_to_shared, target, batched, shared),
        run_xla(apply_to_shared, batched, shared),
        ulps=64,
        scale=20,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_random_keys_are_arguments_and_results(target):
    keys = jax.random.split(jax.random.key(0), (3, 32))
    kernel, leaves = find_kernel(lambda x, y: (x[::-1], y), (Stacked(keys), keys[0, 0]), TARGETS[target])
    reversed_keys, shared = kernel(leaves, 32)
    assert (reversed_keys == keys[::-1]).all() and (shared == keys[0, 0]).all()


def compute_nested_sums(x):
    return jnp.exp(-((x[:, :, None, None] - x) ** 2)).sum(3).sum(2).sum(1).sum(0)


def compute_long_chain(x):
    return functools.reduce(lambda y, _: 0.9 * y + 0.1 * x, range(400), x**2)


@pytest.mark.parametrize("function", [compute_nested_sums, compute_long_chain])
def test_deep_expression_compiles_within_limits(function):
    x = [np.random.default_rng(0).normal(size=(2, 16, 16) if function is compute_nested_sums else (2, 3))]
    assert_equal_results(run_fused(function, "cpu", x), run_xla(function, x), ulps=64)


def test_shared_reduction_is_read_at_varying_index():
    def function(k, table):
        return 2 * table.argmax(-1)[:, k], 2 * table.sum(2)[:, k]

    batched, shared = [np.arange(8) % 3], [np.random.default_rng(0).normal(size=(4, 3, 21))]
    assert_equal_results(run_fused(function, "cpu", batched, shared), run_xla(function, batched, shared), scale=20)


@pytest.mark.parametrize("target", [name for name in TARGETS if name.endswith(("thread", "gpu"))])
def test_diverging_threads_reuse_memory_for_other_dtypes(target):
    def function(x, count):
        y = lax.fori_loop(0, count, lambda _, y: jnp.roll(y, 1) + 1, x)
        is_large = lax.fori_loop(0, 20_000 - count, lambda _, z: ~jnp.roll(z, 1), y > y.mean())
        return y.sum(), is_large.sum()

    batched = [np.tile(np.arange(200.0), (2, 1)), np.array([20_000, 2])]
    assert_equal_results(run_fused(function, target, batched), run_xla(function, batched))


def test_argument_of_wider_dtype_is_converted():
    x = jnp.arange(8.0)
    with jax.enable_x64(False):
        kernel, leaves = find_kernel(jnp.negative, (Stacked(x),), TARGETS["cpu"])
        np.testing.assert_array_equal(kernel(leaves, 8), -np.arange(8))


def test_every_supported_operation_has_a_test(monkeypatch):
    seen, parse_operation = set(), parse._Parser._parse_operation
    monkeypatch.setattr(
        parse._Parser, "_parse_operation", lambda *x: seen.add(x[1].name.split(".")[1]) or parse_operation(*x)
    )
    key = jax.random.key(0)
    cases = [(lambda x, y: x, (key, key))]
    cases += [(apply_elementwise, (np.ones((), dtype),) * 2) for dtype in DTYPES]
    for function, arguments in cases + [
        (function, [x[0] for x in sample_arguments(0)]) for function in STRUCTURED.values()
    ]:
        module = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("cuda",)).compiler_ir()
        build_graph(module, [True] * 2)
    supported = {
        *OPERAND_KINDS,
        *(name.removeprefix("_parse_") for name in dir(parse._Parser) if name.startswith("_parse_")),
    }
    # The CUDA image that runs the GPU tests has JAX 0.11, which emits no fma.
    assert supported - seen <= {"operation", *["fma"] * (jax.__version_info__ < (0, 12))}


def build_random_program(generator, shape, depth):
    """Return a function from a list of arrays of `shape`, and an index, to another such list. It stays bounded."""
    n, m = shape

    def choose_operation():
        a, b = generator.integers(1, 5, 2)
        inner = build_random_program(generator, shape, depth - 1) if depth else None
        simple = [
            lambda x, k: jnp.tanh(x[-a] * x[-b] + 0.3),
            lambda x, k: x[-a] - x[-b].max(1, keepdims=True) / 2,
            lambda x, k: x[-a] / (1 + abs(x[-b]).sum(0)),
            lambda x, k: jnp.sin(x[-a] @ (x[-b].T @ x[-1]) / (n * m)),
            lambda x, k: x[-a][::-1] / 2 + jnp.roll(x[-b], 1, 1) / 2,
            lambda x, k: x[-a].reshape(m, n).T,
            lambda x, k: x[-a][(jnp.arange(n) * a + k) % n],
            lambda x, k: x[-a].at[(jnp.arange(3) * k) % (n + 1)].add(x[-b][0] / 3) / 2,
            lambda x, k: lax.dynamic_update_slice(x[-a], x[-b][:1, ::-1], (k, k * 0)),
            lambda x, k: jnp.sort(x[-a], a % 2) / 2 + x[-b].cumsum(b % 2) / (2 * max(shape)),
            lambda x, k: x[-a],
        ]
        nested = [
            lambda x, k: lax.fori_loop(0, k % 3, lambda j, y: inner(y, k + j), x[-4:])[-a],
            lambda x, k: lax.fori_loop(0, 2, lambda j, y: inner([*y[:3], x[-b]], j), x[-4:])[-a],
            lambda x, k: lax.cond(x[-b][0, 0] > 0.123, lambda: inner(x[-4:], k)[-1], lambda: x[-a]),
            lambda x, k: lax.switch(k % 3, [lambda y: y, lambda y: inner(y, k), lambda y: y[::-1]], x[-4:])[-a],
        ]
        operations = nested if depth and generator.random() < 0.4 else simple
        return operations[generator.integers(len(operations))]

    operations = [choose_operation() for _ in range(5)]
    return lambda arrays, k: functools.reduce(lambda x, operation: [*x, operation(x, k)], operations, list(arrays))[-4:]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 24))])
def test_random_compositions_match_xla(seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.choice([1, 2, 3, 5, 18], 2).tolist())
    program = build_random_program(generator, shape, depth=2)

    def function(x, y, k, shared_x, shared_k):
        return program([x, shared_x, y, shared_x * 2], shared_k if seed % 2 else k)

    batched = [*generator.normal(size=(2, 6, *shape)), generator.integers(0, 7, 6)]
    shared = generator.normal(size=shape), np.array(2)
    expected = run_xla(function, batched, shared)
    for target in TARGETS:
        assert_equal_results(run_fused(function, target, batched, shared), expected, [target] * 4, ulps=4096, scale=1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: [x + i for i in range(500)], "501 arguments and results"),
        (jnp.linalg.inv, "the custom call"),
        (lambda x: jnp.fft.fft(x).real, "complex"),
        (lambda x: x.astype(jnp.bfloat16), "bf16"),
        (lambda x: jax.pure_callback(np.sin, x, x), "callback"),
        (lambda x: jax.debug.print("{}", x), "callback"),
        (lambda x: jnp.convolve(x[0], x[1]), "convolution"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), "SAME"), "reduce_window"),
        (lambda x: lax.bitcast_convert_type(x, jnp.int32), "bitcast_convert"),
        (lambda x: jnp.sort(jnp.tile(x[0], 100)), "a sort of 300 elements"),
        (lambda x: lax.dot(*[x.astype("float32")] * 2, precision=lax.DotAlgorithmPreset.TF32_TF32_F32), "algorithm"),
    ],
)
def test_unsupported_function_is_rejected(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        run_fused(function, "cpu", [np.ones((1, 3, 3))])


def lower_to_graph(function):
    arguments = [x[0] for x in sample_arguments(0)]
    module = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("cuda",)).compiler_ir()
    return functools.partial(build_graph, module, [True, True])


@pytest.mark.parametrize("name", ["flat", "gather", "nested loops", "long reduce"])
def test_kernels_compile_for_other_hardware_without_library_calls(name):
    build = lower_to_graph(STRUCTURED[name])
    ptx = H100.assemble(H100.generate(build)).text
    assert ".target sm_90" in ptx and not re.search(r"\bcall\b|\batom\b", ptx)
    arm = CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4)
    assert arm.assemble(arm.generate(build)).code[18] == 183  # the ELF header's number for AArch64


def test_a_kernel_in_a_reference_cycle_is_freed_without_a_crash():
    target = TARGETS["cpu"]
    kernel = target.load(target.assemble(target.generate(lower_to_graph(STRUCTURED["flat"]))))
    kernel.cycle, reference = kernel, weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None
