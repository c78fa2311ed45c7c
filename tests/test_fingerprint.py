"""Functions that differ share neither a compiled program nor a checkpoint, and equal functions share both."""

import contextlib
import functools
import inspect
import itertools
import subprocess
import sys
import warnings

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import mdpgrad as mg
from mdpgrad.backend.trace_cache import share_epoch
from mdpgrad.backend.traces import Traced, trace

UPGRADE_FLAGS = ("jax_scan3", "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_softmax_custom_jvp")
X = np.array([[0.3, 0.8, 0.8], [-1.5, 0.0, 7.0], [2.5, 0.6, -0.2]])
#: Ways to pass one array to a function. The first that traces is used.
CALLS = (
    lambda function, x: function(x),
    lambda function, x: function(x, x.T),
    lambda function, x: function(jnp.sort(x[0]), x[0]),
    lambda function, x: function(x, x.T, x[::-1]),
    lambda function, x: function((3 * x).astype(int), abs(2 * x.T).astype(int)),
)
#: Two values for each keyword.
ATTRIBUTES = {
    **dict.fromkeys(("axis", "k", "offset", "ddof", "decimals", "dimension"), (0, 1)),
    **dict.fromkeys(("reverse", "descending", "approximate", "right", "keepdims", "rowvar", "invert"), (False, True)),
    **dict.fromkeys(("negative_slope", "alpha", "epsilon", "b", "period", "fill_value"), (0.5, 2.0)),
    "side": ("left", "right"),
    "mode": ("full", "same"),
    "size": (2, 3),
    "dtype": (jnp.float32, jnp.float64),
    "rounding_method": tuple(lax.RoundingMethod),
}
#: These read files, change settings, or return unspecified values.
EXCLUDED = ("load", "save", "fromfile", "set_printoptions", "printoptions", "empty")
#: Every policy has the value 64.
BANDIT = mg.envs.bandit([8.0, 8.0], gamma=0.875)
SCALE = 1.0


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["default", "upgraded"])
def upgrade_flags(request):
    previous = {name: jax.config.values[name] for name in UPGRADE_FLAGS if name in jax.config.values}
    for name in previous:
        jax.config.update(name, request.param)
    with jax.numpy_rank_promotion("allow"), warnings.catch_warnings(action="ignore"):
        yield
    for name, value in previous.items():
        jax.config.update(name, value)


def list_public_functions():
    for module in (jnp, lax, jax.nn, jax.scipy.special):
        for name, function in sorted(vars(module).items()):
            if callable(function) and not isinstance(function, type) and not name.startswith(("_", *EXCLUDED)):
                yield f"{module.__name__}.{name}", function


def bind_to_array(function):
    """Return `function` as a function from one array to one real vector, or None if no form of call traces."""

    def apply(call, x):
        return jnp.concatenate([jnp.ravel(y).real.astype(float) for y in jax.tree.leaves(call(function, x))])

    for call in CALLS:
        with contextlib.suppress(Exception):
            jax.eval_shape(functools.partial(apply, call), X)
            return functools.partial(apply, call)
    return None


def can_share_program(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second)


def assert_no_false_sharing(functions):
    """Where two functions share a program or a checkpoint, the one's trace must reproduce the other's results."""
    programs, checkpoints = {}, {}
    with share_epoch():
        traces = {name: trace(function, X) for name, function in functions.items()}
    for name, traced in traces.items():
        program = programs.setdefault(traced.equations, traced).equations
        for shared in (Traced(traced.numbers, program), checkpoints.setdefault(traced.compute_digest(), traced)):
            if shared.equations is not traced.equations:
                np.testing.assert_array_equal(jax.jit(shared.__call__)(X), jax.jit(functions[name])(X), err_msg=name)
    return traces


def sample_functions(seed, count):
    functions = list(list_public_functions())
    for index in np.random.default_rng(seed).permutation(len(functions))[:count]:
        name, function = functions[index]
        if bound := bind_to_array(function):
            yield name, bound


def test_functions_with_different_operations_share_nothing(upgrade_flags):
    functions = dict(sample_functions(seed=0, count=300))
    traces = assert_no_false_sharing(functions)
    assert len(functions) > 150
    assert len({traced.equations for traced in traces.values()}) > 0.7 * len(functions)
    for name in list(functions)[:40]:
        assert can_share_program(trace(functions[name], X), traces[name]), name


def test_functions_with_different_attributes_share_nothing(upgrade_flags):
    functions = {}
    for name, function in list_public_functions():
        with contextlib.suppress(ValueError, TypeError):
            for keyword in sorted(inspect.signature(function).parameters.keys() & ATTRIBUTES):
                functions[name, keyword] = [functools.partial(function, **{keyword: x}) for x in ATTRIBUTES[keyword]]
    keys, pair_count = list(functions), 0
    sample = [keys[index] for index in np.random.default_rng(1).permutation(len(keys))[:70]]
    for key in [*sample, ("jax.numpy.searchsorted", "side"), ("jax.numpy.digitize", "right")]:
        if all(pair := list(map(bind_to_array, functions[key]))):
            assert_no_false_sharing({(key, index): function for index, function in enumerate(pair)})
            pair_count += 1
    assert pair_count > 40


def create_jvp_function(derivative):
    function = jax.custom_jvp(lambda x: 2 * x)
    function.defjvp(lambda primals, tangents: (function(*primals), derivative(*primals) * tangents[0]))
    return function


def create_vjp_function(derivative):
    function = jax.custom_vjp(lambda x: 2 * x)
    function.defvjp(lambda x: (2 * x, x), lambda x, cotangent: (derivative(x) * cotangent,))
    return function


def create_primitive(function):
    primitive = Primitive("user_primitive")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    ad.defjvp(primitive, lambda tangent, x: tangent)
    batching.defvectorized(primitive)
    return primitive.bind


def solve_root(function, x):
    return lax.custom_root(lambda y: y - x, x, lambda *_: function(x), lambda g, y: y / g(jnp.ones_like(y)))


def solve_root_with_tangent(function, x):
    return lax.custom_root(lambda y: y - x, x, lambda _, y: y, lambda _, y: y * function(x))


#: Each turns an elementwise function into one that holds it in a body or a rule.
CONSTRUCTS = {
    "scan": lambda f: lambda x: lax.scan(lambda carry, row: (carry, f(row)), 0, x)[1],
    "cond": lambda f: lambda x: lax.cond(x[0, 0] > 0, f, jnp.negative, x),
    "remat": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    "root": lambda f: functools.partial(solve_root, f),
    "root's tangent solve": lambda f: functools.partial(solve_root_with_tangent, f),
    "primitive": create_primitive,
    "jvp": create_jvp_function,
    "vjp": create_vjp_function,
    "second jvp": lambda f: create_jvp_function(create_jvp_function(f)),
    "second vjp": lambda f: create_vjp_function(create_vjp_function(f)),
    "vjp in scan": lambda f: CONSTRUCTS["scan"](create_vjp_function(f)),
}


@functools.cache
def sample_elementwise_functions():
    """Return real elementwise functions whose values on `X` differ pairwise."""
    functions = list(list_public_functions())
    by_values = {}
    for index in np.random.default_rng(2).permutation(len(functions)):
        function = functions[index][1]
        with contextlib.suppress(Exception):
            if all(jax.eval_shape(function, x) == jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (X, X[0])):
                by_values.setdefault(np.asarray(function(X)).round(6).tobytes(), function)
        if len(by_values) == 12:
            return list(by_values.values())
    raise AssertionError(f"found {len(by_values)} elementwise functions, expected 12")


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_functions_with_different_bodies_or_rules_share_nothing(construct, upgrade_flags):
    functions, generator = sample_elementwise_functions(), np.random.default_rng(list(CONSTRUCTS).index(construct))
    sample = [functions[index] for index in generator.permutation(len(functions))[:3]]
    traces = [trace(CONSTRUCTS[construct](function), X) for function in sample]
    for first, second in itertools.combinations(traces, 2):
        assert not can_share_program(first, second)
        assert first.compute_digest() != second.compute_digest()
    assert can_share_program(*(trace(CONSTRUCTS[construct](lambda x: jnp.sin(x)), X) for _ in range(2)))


def create_product(kind, is_swapped):
    """The two variants differ only in which factor of the rule is the tangent."""
    product, order = kind(lambda x, y: x * y), -1 if is_swapped else 1
    if kind is jax.custom_jvp:
        product.defjvp(lambda *pairs: (pairs[0][0] * pairs[0][1], pairs[::order][0][0] * pairs[::order][1][1]))
    else:
        product.defvjp(lambda x, y: (x * y, x * y), lambda *x: (jnp.tanh(x[::order][0]) * x[::order][1], None))
    return lambda x: product(x, x.T)


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_rules_that_swap_primal_and_tangent_share_nothing(kind, upgrade_flags):
    first, second, first_again = (trace(create_product(kind, is_swapped), X) for is_swapped in (False, True, False))
    assert first.compute_digest() == first_again.compute_digest() != second.compute_digest()


@pytest.mark.slow
def test_digest_ignores_import_order_and_traces_are_evicted():
    script = """if True:
        import gc, sys, jax.numpy as jnp, numpy as np, mdpgrad
        from mdpgrad.backend.traces import trace
        counts = []
        for _ in range(3 if sys.argv[1] == "late" else 0):
            for _ in range(512):
                trace(lambda x: jnp.linalg.norm(jnp.where(x > 0, x, 0) + x), np.ones(3))
            gc.collect()
            counts.append(len(gc.get_objects()))
        assert not counts or counts[2] - counts[1] < 5000, counts
        from jax.experimental import sparse
        matrix = sparse.BCOO.fromdense(np.eye(3))
        print(trace(lambda x: matrix @ x, np.ones(3)).compute_digest())
    """
    assert len({subprocess.check_output([sys.executable, "-c", script, order]) for order in ("early", "late")}) == 1


def call_host(x):
    return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


def create_vmap_function(function):
    batched = jax.custom_batching.custom_vmap(function)
    batched.def_vmap(lambda size, is_batched, x: (function(x), True))
    return batched


@pytest.mark.parametrize("construct", ["scan", "root", "primitive", "jvp"])
def test_callback_or_batching_rule_differs_from_itself(construct, upgrade_flags):
    for hidden in (call_host, *[create_vmap_function(jnp.sin)] * (construct != "primitive")):
        function = CONSTRUCTS[construct](hidden)
        first, second = trace(function, X), trace(function, X)
        assert not can_share_program(first, second)
        assert first.compute_digest() == second.compute_digest()


def test_generator_setting_inside_function_changes_fingerprint():
    def draw(is_partitionable, x):
        with jax.threefry_partitionable(is_partitionable):
            return jax.random.bits(jax.random.key(x.argmax()), (4,))

    assert not can_share_program(*(trace(functools.partial(draw, flag), X) for flag in (False, True)))


def test_sweep_and_checkpoint_distinguish_roots(tmp_path):
    def create_utility(degree):
        return lambda visitation: solve_root(jnp.sqrt if degree == 2 else jnp.cbrt, visitation.value)

    options = {"steps": 0, "step_size": 0.1}
    runs = mg.sweep(BANDIT, utility=mg.vary(create_utility, degree=[2, 3]), **options)
    np.testing.assert_allclose(runs.objective[:, 0], [8, 4])
    for _ in range(2):
        mg.sweep(BANDIT, utility=create_utility(2), checkpoint=tmp_path, **options)
    with pytest.raises(mg.InputError, match="utility was other code"):
        mg.sweep(BANDIT, utility=create_utility(3), checkpoint=tmp_path, **options)


def apply_scale(x):
    return SCALE * x


class ScaleModule(flax.linen.Module):
    def __call__(self, x):
        return SCALE * x


def get_scale(_):
    return np.float64(SCALE)


WRAPPERS = {
    "equinox": equinox.filter_jit(apply_scale),
    "flax": functools.partial(jax.jit(ScaleModule().apply), {}),
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [apply_scale]),
    "constant piece": lambda x: x * jnp.piecewise(x, [x > 0], [get_scale]),
    "inline": jax.jit(apply_scale, inline=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_edit_inside_library_wrapper_is_followed(wrapper, monkeypatch):
    for scale in (1.0, 3.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        actual = mg.objective(np.zeros((1, 2)), BANDIT, utility=lambda visitation: WRAPPERS[wrapper](visitation.value))
        assert actual == pytest.approx(64 * scale)


def test_global_set_by_each_setting_is_followed(monkeypatch):
    def compute_utility(scale, visitation):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        return WRAPPERS["equinox"](visitation.value)

    utilities = mg.vary(lambda scale: functools.partial(compute_utility, scale), scale=[1.0, 3.0])
    np.testing.assert_allclose(mg.sweep(BANDIT, steps=0, step_size=0.1, utility=utilities).objective[:, 0], [64, 192])


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_edit_inside_jitted_helper_of_backward_rule_is_followed(transform, monkeypatch):
    mdp, layer = mg.envs.bandit([1.0, 0.0], gamma=0.5), jax.custom_vjp(lambda x: x)
    layer.defvjp(lambda x: (x, None), lambda _, cotangent: (WRAPPERS["equinox"](cotangent),))
    for scale in (1.0, 3.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        gradient = transform(lambda theta: mg.policy_gradient(theta, mdp, utility=lambda x: layer(x.value)))
        np.testing.assert_allclose(gradient(np.zeros((1, 2))), [[scale / 2, -scale / 2]])
