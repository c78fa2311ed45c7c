"""Knowing a user's code by what it computes now.

`jit` knows a function by its identity, and so misses an edited helper or a changed global. Each call therefore
traces the user's code afresh, with its own Python values, and the compiled program replays that trace. The
trace's arrays and real numbers are inputs of the program, wherever in Python they came from. So a program is used
again exactly when nothing but those numbers has changed.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var
from jax.tree_util import PyTreeDef, keystr

from mdpgrad.backend import trace_cache
from mdpgrad.backend.fingerprint import Feature, Fingerprint, compute_jaxpr_fingerprint
from mdpgrad.backend.hashing import compute_digest, describe_array
from mdpgrad.backend.shards import mesh_axes, require_no_other_axes, varying
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import PyTree

_DATA = (str, int, float, np.ndarray, np.generic, jax.Array, type(None))


def is_built_in(value: object, libraries: tuple[str, ...] = ()) -> bool:
    """Whether `value` holds only what nobody edits: data, our own pytrees, and the `libraries`' plain functions."""
    if isinstance(value, _DATA):
        return True
    if type(value) is tuple:
        return all(is_built_in(item, libraries) for item in value)
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0] in libraries and not value.__closure__
    is_ours = type(value).__module__.startswith("mdpgrad.") and jax.tree_util.is_tree_node(type(value))
    return is_ours and all(is_built_in(field, libraries) for field in vars(value).values())


@dataclasses.dataclass(frozen=True)
class Equations:
    fingerprint: Fingerprint
    #: A unique object if the fingerprint does not identify an executable, so that no other `Equations` are equal.
    nonce: object
    #: The paths of the arguments' leaves that are read. The others may change their shapes, or be left out.
    inputs: tuple[str, ...]
    outputs: PyTreeDef
    #: Unlike their equality, it tells apart two dataclasses of the user's that have as many fields.
    hash_of_outputs: int
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@pytree
class Traced:
    """A function, as the equations that it evaluates and the numbers in them."""

    numbers: list[Array | np.ndarray]
    equations: Equations = static()

    #: The equations hold for the types that the numbers had.
    keeps_types: ClassVar[bool] = True

    def __call__(self, *arguments: PyTree) -> PyTree:
        leaves, equations = {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(arguments)}, self.equations
        results = jax.core.eval_jaxpr(
            equations.jaxpr, [], *self.numbers, *varying([leaves[x] for x in equations.inputs])
        )
        return jax.tree.unflatten(equations.outputs, varying(results))

    @property
    def result_types(self) -> PyTree:
        avals: list = [x.aval for x in self.equations.jaxpr.outvars]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
        return jax.tree.unflatten(self.equations.outputs, types)

    def compute_digest(self) -> str:
        """Return a digest of the fingerprint, the paths of the inputs and outputs, and the constants."""
        equations = self.equations
        results = jax.tree.unflatten(equations.outputs, range(equations.outputs.num_leaves))  # type: ignore[attr-defined]
        outputs = (keystr(path) for path, _ in jax.tree.leaves_with_path(results))
        texts = [equations.fingerprint.digest, *equations.inputs, *outputs, *map(describe_array, self.numbers)]
        return compute_digest([";".join(texts)])


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Traced:
    """`function` as it is now, for arguments of these shapes."""
    paths, structure = jax.tree.flatten_with_path(arguments)
    # A sweep traces once for each setting, and JAX would spend a fifth of that time on finding these.
    types = {key: jax.typeof(leaf) for key, leaf in {id(leaf): leaf for _, leaf in paths}.items()}

    if mesh_axes():
        types = jax.tree.map(jax.typeof, varying({key: jnp.zeros(x.shape, x.dtype) for key, x in types.items()}))

    with trace_cache.enter_shared_epoch():
        # JAX caches traces by function object too, so this one must be new.
        of_leaves = jax.make_jaxpr(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)), return_shape=True)
        closed, shapes = of_leaves(*(types[id(leaf)] for _, leaf in paths))
    require_no_other_axes(closed.consts)
    jaxpr, numbers, read = closed.jaxpr, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True)), set()

    def lifted(atom: Var | Literal) -> Var | Literal:
        if isinstance(atom, Var):
            read.add(atom)
        elif np.ndim(atom.val) or jnp.issubdtype(np.asarray(atom.val).dtype, jnp.inexact):
            numbers[variable := Var(atom.aval)] = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return variable
        return atom

    # From the end, so that what no result depends on does not count as read.
    outputs, equations = list(map(lifted, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not read.isdisjoint(equation.outvars):
            equations.append(equation.replace(invars=list(map(lifted, equation.invars))))
    inputs = {
        variable: keystr(path) for variable, (path, _) in zip(jaxpr.invars, paths, strict=True) if variable in read
    }
    jaxpr = jaxpr.replace(constvars=[], invars=[*numbers, *inputs], outvars=outputs, eqns=equations[::-1])
    with trace_cache.enter_shared_epoch():
        fingerprint = compute_jaxpr_fingerprint(jaxpr)
    if Feature.USER_BODY in fingerprint.features:
        trace_cache.discard_shared_epoch()
    results, nonce = jax.tree.structure(shapes), None if fingerprint.identifies_executable else object()
    return Traced(
        [x if isinstance(x, jax.Array) else np.asarray(x) for x in numbers.values()],
        Equations(fingerprint, nonce, tuple(inputs.values()), results, hash(results), jaxpr),
    )


def traces_in(tree: PyTree) -> list[Traced]:
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Traced)) if isinstance(x, Traced)]


def has_feature(tree: PyTree, feature: Feature) -> bool:
    return any(feature in traced.equations.fingerprint.features for traced in traces_in(tree))


def apply_current_rules[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function that is about to be traced, so that the user's derivative rules see no cached trace."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> T:
        if not has_feature(arguments, Feature.PYTHON_RULE):
            return function(*arguments)
        with trace_cache.enter_new_epoch():
            return function(*arguments)

    return call


def jit_package_function[T](function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """Return `jax.jit(function)` with traces that stay cached when the user's code calls it.

    The arguments must hold the user's code only as `Traced` values.
    """
    jitted = jax.jit(apply_current_rules(function), **options)

    def call(*arguments: PyTree) -> T:
        with trace_cache.enter_default_epoch():
            return jitted(*arguments)

    return call


def inputs_of(tree: PyTree) -> set[str]:
    """The paths of all that the traces in `tree` read, such as "[0].gradient"."""
    return {path for traced in traces_in(tree) for path in traced.equations.inputs}
