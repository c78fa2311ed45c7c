"""Policies whose logits are a function of fewer parameters."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.runs import contract
from mdpgrad.backend.summaries import brief
from mdpgrad.backend.tracing import is_traced, pytree, static
from mdpgrad.backend.types import AnyArray, Numbers, PyTree
from mdpgrad.model.checks import Checks, as_array, as_count, as_shaped
from mdpgrad.model.labels import PAIR
from mdpgrad.model.mdp import MDP
from mdpgrad.policies.base import Policy


def _finite(name: str, values: AnyArray, axes: tuple[str, ...]) -> None:
    if not is_traced(values):
        Checks().entries(name, values, np.isfinite(values), "it must be finite", axes)


@pytree
class LogLinear(Policy):
    """π(a|s) ∝ exp(θ · features[s, a]). A random start draws θ from N(0, 1/d), for d features."""

    params_dims = ("feature",)

    features: Numbers

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={brief(self.features)})"

    def check_model(self, mdp: MDP) -> None:
        features = as_array("features", self.features)
        if not hasattr(self.features, "shape") or features.ndim != 3 or features.shape[:2] != mdp.mask.shape:
            expected = f"({mdp.n_states}, {mdp.n_actions}, d)"
            raise InputError(f"features must be an array {expected}, [state, action, feature], got {features.shape}")
        _finite("features", features, (*PAIR, "feature"))

    def init(self, key: Array, mdp: MDP) -> Array:
        size = self.features.shape[-1]
        return jax.random.normal(key, (size,), mdp.dtype) / size**0.5

    def uniform(self, mdp: MDP) -> Array:
        return jnp.zeros(self.features.shape[-1], mdp.dtype)

    def shaped(self, name: str, params: Numbers, mdp: MDP) -> AnyArray:
        return as_shaped(name, params, self.features.shape[-1:], self.params_dims).astype(mdp.dtype)

    def scores(self, params: Array, mask: Array) -> Array:
        return contract("sad,d->sa", self.features.astype(params.dtype), params)

    def pull_back_bound(self, params: Array, mask: Array, bound: Array) -> Array:
        return contract("sad,sa->d", abs(self.features.astype(params.dtype)), bound)


def _check_observations(observations: Numbers, mdp: MDP) -> None:
    if observations is None:
        return
    if getattr(observations, "shape", ())[:1] != (mdp.n_states,):
        raise InputError(f"observations must be an array with one row for each of the {mdp.n_states} states")
    _finite("observations", as_array("observations", observations), ("state", "entry"))


def _observed(observations: Numbers, n_states: int, dtype: np.dtype) -> Array:
    if observations is None:
        return jnp.eye(n_states, dtype=dtype)
    return jnp.asarray(observations, dtype if observations.dtype.kind == "f" else None)


@pytree
class Neural(Policy):
    """Logits from any pure function, such as a Flax or Equinox network.

    Args:
        apply: `(params, observation) -> logits [A]`, for one state.
        initialise: `key -> params`, a pytree of arrays. Only `optimize` and `sweep` need it.
        observations: an array with one row per state; one-hot rows if left out.
    """

    apply: Callable[[PyTree, Array], Array] = static()
    initialise: Callable[[Array], PyTree] | None = static(default=None)
    observations: Numbers = None

    def check_model(self, mdp: MDP) -> None:
        _check_observations(self.observations, mdp)

    def init(self, key: Array, mdp: MDP) -> PyTree:
        if self.initialise is None:
            raise InputError("Neural needs initialise, a function from a key to parameters, or pass init")
        return self.shaped("the result of initialise", self.initialise(key), mdp)

    def scores(self, params: PyTree, mask: Array) -> Array:
        dtype = jax.tree.leaves(params)[0].dtype
        # The user's contractions get their precision when they are traced, and their derivatives inherit it.
        with jax.default_matmul_precision("highest"):
            logits = jax.vmap(self.apply, (None, 0))(params, _observed(self.observations, len(mask), dtype))
        if logits.shape != mask.shape:
            raise InputError(f"apply must give {mask.shape[1]} logits for a state, got shape {logits.shape[1:]}")
        return logits.astype(dtype)


@pytree
class MLP(Policy):
    """A small tanh network from a state's observation (one-hot if left out) to its logits."""

    hidden: tuple[int, ...] = static(default=(16,))
    observations: Numbers = None

    def check_model(self, mdp: MDP) -> None:
        if not isinstance(self.hidden, tuple):
            raise InputError(f"hidden must be a tuple of layer widths, such as (16,), got {self.hidden!r}")
        _check_observations(self.observations, mdp)

    def init(self, key: Array, mdp: MDP) -> list[dict[str, Array]]:
        inputs = mdp.n_states if self.observations is None else self.observations[0].size
        sizes = [inputs, *(as_count("hidden", width) for width in self.hidden), mdp.n_actions]
        weight_count = sum(n * m for n, m in itertools.pairwise(sizes))
        require_memory(mdp.dtype.itemsize * weight_count, f"MLP(hidden={self.hidden})", "use narrower layers")
        return [
            {"weight": jax.random.normal(key, (n, m), mdp.dtype) / n**0.5, "bias": jnp.zeros(m, mdp.dtype)}
            for key, (n, m) in zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
        ]

    def uniform(self, mdp: MDP) -> list[dict[str, Array]]:
        """The last layer is zero. The others are random, or no gradient would ever reach them."""
        *layers, last = self.init(jax.random.key(0), mdp)
        return [*layers, jax.tree.map(jnp.zeros_like, last)]

    def scores(self, params: list[dict[str, Array]], mask: Array) -> Array:
        x = None if self.observations is None else self.observations.reshape(len(mask), -1)
        for depth, layer in enumerate(params):
            weight = layer["weight"]
            # A one-hot input just selects a row of the weights.
            x = weight if x is None else contract("si,io->so", x.astype(weight.dtype), weight)
            x = x + layer["bias"][None]
            x = jnp.tanh(x) if depth < len(params) - 1 else x
        if x is None or x.shape != mask.shape:
            raise InputError("params do not fit this MLP and model; make them with its init")
        return x
