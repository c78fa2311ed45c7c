"""The fingerprint of a jaxpr, which is equal for two traces only if they compute the same function.

It fails closed. An equation is hashed by its parameters only if its primitive is JAX's and every parameter has a type
that is listed here. Any other equation is hashed by the StableHLO of its value and its derivatives. What that cannot
show, such as the code of a host callback, makes the fingerprint `Feature.OPAQUE`.
"""

import enum
import functools
import itertools
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import random as generators
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from mdpgrad.backend.hashing import compute_digest, describe_array
from mdpgrad.backend.tracing import derived_from

_DERIVATIVE_ORDER = 2
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
#: No function in it is public, so none has a batching rule from the user.
_SOLVER_DIRECTORY = f"{_PACKAGE_DIRECTORY}linear{os.sep}"
_LIBRARY_DIRECTORIES = (
    _PACKAGE_DIRECTORY,
    *(f"{Path(jax.__file__).parents[1] / name}{os.sep}" for name in ("jax", "optax")),
)

#: The types whose `repr` determines what an equation computes, and the names of JAX's own such types.
_SCALAR_TYPES = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum)
_JAX_VALUE_TYPES = {
    *("AbstractMesh", "Mesh", "NamedSharding", "SingleDeviceSharding", "UnspecifiedValue"),
    *("FTTuple", "PyTreeDef", "RefKind", "ShapedArray"),
}
_GENERATORS = (generators.threefry_prng_impl, generators.rbg_prng_impl, generators.unsafe_rbg_prng_impl)
_CALLBACK_TARGET = re.compile(r"custom_call @\w*python\w*callback")

type FlatFunction = Callable[..., Sequence[Array]]


class Feature(enum.Flag):
    """What a jaxpr holds besides the operations that its digest covers."""

    NONE = 0
    #: Code that can change a result and that the digest does not cover.
    OPAQUE = enum.auto()
    #: A host callback without outputs, which cannot change a result.
    EFFECT_ONLY_CALLBACK = enum.auto()
    #: A derivative rule in Python, which JAX calls whenever the jaxpr is differentiated.
    PYTHON_RULE = enum.auto()
    #: A loop body, branch or jitted function of the user's, whose trace JAX has cached.
    USER_BODY = enum.auto()


class Fingerprint(NamedTuple):
    #: It is equal for equal computations, in any process with the same libraries.
    digest: str
    features: Feature

    @property
    def identifies_executable(self) -> bool:
        """Whether jaxprs with this digest can share an executable."""
        return not self.features & (Feature.OPAQUE | Feature.EFFECT_ONLY_CALLBACK)


type _Part = str | Feature | Fingerprint


class _UnknownEquation(Exception):
    """The primitive or a parameter of an equation is not known to be determined by its text."""


def _combine_parts(parts: Iterator[_Part]) -> Fingerprint:
    texts, features = [], Feature.NONE
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, Feature):
            features |= part
        else:
            texts.append(part.digest)
            features |= part.features
    return Fingerprint(compute_digest([";".join(texts)]), features)


def _is_defined_in(function: Any, directories: str | tuple[str, ...]) -> bool:
    return (function.debug_info.func_filename or "").startswith(directories)


def _is_jax_module(name: str) -> bool:
    return name.partition(".")[0] in ("jax", "jaxlib")


@functools.lru_cache(maxsize=1)
def _find_jax_primitives(module_count: int) -> frozenset[Primitive]:
    """Return the primitives that JAX's modules define. Only an import, which changes `module_count`, adds one."""
    modules = [module for name, module in list(sys.modules.items()) if _is_jax_module(name)]
    return frozenset(x for module in modules for x in list(vars(module).values()) if issubclass(type(x), Primitive))


_describe_context = functools.lru_cache(maxsize=64)(repr)


def _describe_constant(value: Any) -> _Part:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return Feature.OPAQUE
    if isinstance(value, jax.Array):
        return derived_from(value, "description", lambda: describe_array(value))
    return describe_array(np.asarray(value))


#: For each nested jaxpr and derivative order. Most are those of `jax.numpy`, which recur in every setting of a sweep.
_body_fingerprints: weakref.WeakKeyDictionary[Jaxpr, dict[int | None, Fingerprint]] = weakref.WeakKeyDictionary()


def _describe_parameter(value: Any, order: int | None) -> Iterator[_Part]:
    kind = type(value)
    if isinstance(value, _SCALAR_TYPES) or (kind is type and issubclass(value, np.generic)):
        yield repr(value)
    elif isinstance(value, Jaxpr):
        if order not in (known := _body_fingerprints.setdefault(value, {})):
            known[order] = compute_jaxpr_fingerprint(value, order)
        yield known[order]
        yield Feature.NONE if _is_defined_in(value, _LIBRARY_DIRECTORIES) else Feature.USER_BODY
    elif any(value is generator for generator in _GENERATORS):
        yield value.name
    elif kind.__name__ in _JAX_VALUE_TYPES and _is_jax_module(kind.__module__):
        yield repr(value)
    elif isinstance(value, tuple | list | dict):
        yield f"{kind.__name__} {len(value)}"
        for item in sorted(value.items()) if isinstance(value, dict) else value:
            yield from _describe_parameter(item, order)
    elif isinstance(value, np.ndarray | jax.Array):
        yield from (_describe_constant(value), str(value.dtype))
    elif _is_jax_module(kind.__module__) and any(base.__name__ == "HiPrim" for base in kind.__mro__):
        # JAX compares its high-level primitives, such as that of `searchsorted`, by their class and `params`.
        yield kind.__qualname__
        yield from _describe_parameter(value.params, order)
    elif order is not None:
        raise _UnknownEquation


def _isolate_equation(equation: JaxprEqn, parent: Jaxpr) -> tuple[FlatFunction, list]:
    """Return the equation as a function of its operands, with the abstract values of those."""
    inputs, outputs = ([Var(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars))
    body = parent.replace(
        constvars=[], consts=[], invars=inputs, outvars=outputs, eqns=[equation.replace([*inputs], outputs)]
    )
    return functools.partial(jax.core.eval_jaxpr, body, []), [variable.aval for variable in inputs]


def _is_differentiable(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _differentiate(function: FlatFunction, constant_count: int = 0, is_forward: bool = False) -> FlatFunction:
    """Return the JVP or VJP of `function` in its inexact operands after the first `constant_count`."""

    def compute_derivative(*operands: Array) -> Sequence[Array]:
        primals = {i: x for i, x in enumerate(operands) if i >= constant_count and _is_differentiable(x)}

        def evaluate(values: dict[int, Array]) -> list[Array]:
            return list(filter(_is_differentiable, function(*(values.get(i, x) for i, x in enumerate(operands)))))

        # The barrier makes new variables, so that the trace distinguishes a rule's tangents from its primals.
        if is_forward:
            return jax.tree.leaves(jax.jvp(evaluate, (primals,), (lax.optimization_barrier(primals),)))
        results, pullback = jax.vjp(evaluate, primals)
        return jax.tree.leaves((results, pullback(lax.optimization_barrier(results))))

    return compute_derivative


def _describe_derivative_rule(equation: JaxprEqn, parent: Jaxpr, order: int) -> Iterator[_Part]:
    """A `custom_jvp` or `custom_vjp` rule is Python code until it is applied, so this applies it."""
    is_forward = equation.primitive.name == "custom_jvp_call"
    # The package's rules are never edited, and some are slow to trace.
    if order and not _is_defined_in(equation.params["jvp_jaxpr_fun" if is_forward else "bwd"], _PACKAGE_DIRECTORY):
        function, types = _isolate_equation(equation, parent)
        derivative = _differentiate(function, equation.params["num_consts"], is_forward)
        yield from (Feature.PYTHON_RULE, compute_jaxpr_fingerprint(jax.make_jaxpr(derivative)(*types), order - 1))


def _describe_lowerings(equation: JaxprEqn, parent: Jaxpr, order: int) -> Iterator[_Part]:
    """Lower the equation, its derivatives up to `order` and its batched form, which apply all its Python rules."""
    function, types = _isolate_equation(equation, parent)
    variants = [function]
    for _ in range(order):
        variants.append(_differentiate(variants[-1]))
    variants.append(lambda *operands: jax.vmap(function, axis_size=2)(*(jnp.stack([x, x]) for x in operands)))
    yield Feature.PYTHON_RULE | Feature.USER_BODY
    for variant in variants:
        traced = jax.jit(variant, keep_unused=True).trace(*types)
        yield compute_lowering_fingerprint(traced, traced.lower())


def _describe_equation(equation: JaxprEqn, parent: Jaxpr, order: int | None) -> Iterator[_Part]:
    name, parameters = equation.primitive.name, equation.params
    if order is not None and equation.primitive not in _find_jax_primitives(len(sys.modules)):
        raise _UnknownEquation
    if "callback" in parameters:
        yield Feature.OPAQUE if equation.outvars else Feature.EFFECT_ONLY_CALLBACK
    elif name == "custom_vmap_call":
        # The rule may depend on the batch's size and axes, so no finite number of traces determines it.
        yield Feature.NONE if _is_defined_in(parameters["call"], _SOLVER_DIRECTORY) else Feature.OPAQUE
        yield from _describe_parameter(parameters["call"], order)
    elif name in ("custom_jvp_call", "custom_vjp_call"):
        yield from _describe_parameter(parameters["call_jaxpr"], order)
        yield from _describe_derivative_rule(equation, parent, order or 0)
    else:
        yield from _describe_parameter(parameters, order)


def _describe_jaxpr(jaxpr: Jaxpr, order: int | None) -> Iterator[_Part]:
    counter = itertools.count()
    indices = dict(zip((*jaxpr.constvars, *jaxpr.invars), counter, strict=False))

    def describe_operands(atoms: Sequence[Var | Literal]) -> Iterator[_Part]:
        for atom in atoms:
            yield _describe_constant(atom.val) if isinstance(atom, Literal) else f"%{indices[atom]}"
            yield atom.aval.str_short()

    yield from map(_describe_constant, jaxpr.consts)
    context = None
    for equation in jaxpr.eqns:
        if equation.ctx is not context:  # it holds settings such as `jax_threefry_partitionable`
            yield _describe_context(context := equation.ctx)
        yield from (equation.primitive.name, *describe_operands(equation.invars))
        try:
            try:
                yield from list(_describe_equation(equation, jaxpr, order))
            except _UnknownEquation:
                yield from _describe_lowerings(equation, jaxpr, order or 0)
        except Exception:  # a rule may raise anything, and the user's call need not apply that rule
            yield Feature.OPAQUE
        indices |= dict(zip(equation.outvars, counter, strict=False))
    yield from describe_operands(jaxpr.outvars)


def compute_jaxpr_fingerprint(jaxpr: Jaxpr, order: int | None = _DERIVATIVE_ORDER) -> Fingerprint:
    """Return a fingerprint of `jaxpr` and its derivatives up to `order`.

    With `order=None`, unknown equations are skipped, because the caller hashes the StableHLO too.
    """
    return _combine_parts(_describe_jaxpr(jaxpr, order))


def compute_lowering_fingerprint(traced: jax.stages.Traced, lowered: jax.stages.Lowered) -> Fingerprint:
    """Return a fingerprint of the StableHLO, and of the constants and Python rules that only the jaxpr shows."""
    text = lowered.as_text()
    # The text of a callback holds an index or an address, which differs between processes.
    lowering = Feature.OPAQUE if _CALLBACK_TARGET.search(text) else text
    return _combine_parts(iter([lowering, compute_jaxpr_fingerprint(traced.lojax.jaxpr, None)]))
