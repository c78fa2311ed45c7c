"""What a policy class provides."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import to_device
from mdpgrad.backend.types import PyTree
from mdpgrad.model.checks import as_array
from mdpgrad.model.mdp import MDP
from mdpgrad.values.softmax import softmax


class Policy(ABC):
    """A map from parameters to a score for each state and action, written for one run. It is a pytree."""

    #: Scores are logits. If this is false they are probabilities, and `project` keeps them valid.
    has_logits: ClassVar[bool] = True
    #: Names for the axes of the parameters in a sweep's results, if they are one array.
    params_dims: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def init(self, key: Array, mdp: MDP) -> PyTree:
        """Random parameters."""

    @abstractmethod
    def scores(self, params: PyTree, mask: Bool[Array, "S A"]) -> Float[Array, "S A"]:
        """The logits, or the probabilities if `has_logits` is false. Those of unavailable actions are ignored."""

    def uniform(self, mdp: MDP) -> PyTree:
        """The parameters of the uniform policy."""
        raise InputError(f"{type(self).__name__} has no known uniform parameters; pass them as init")

    def project(self, params: PyTree, mask: Bool[Array, "S A"]) -> PyTree:
        """The nearest valid parameters."""
        return params

    def check_model(self, mdp: MDP) -> None:
        """Raise if the class does not fit the model's sizes."""
        return

    def shaped(self, name: str, params: PyTree, mdp: MDP) -> PyTree:
        """Parameters or a gradient as arrays of the model's dtype, or an error if the shapes are wrong."""
        return jax.tree.map(lambda leaf: as_array(name, leaf).astype(mdp.dtype), params)

    def checked(self, name: str, params: PyTree, mdp: MDP) -> PyTree:
        """As `shaped`, for parameters that must also describe a policy."""
        return self.shaped(name, params, mdp)

    def pull_back_bound(self, params: PyTree, mask: Bool[Array, "S A"], bound: Array) -> PyTree:
        """|J|ᵀ bound for the Jacobian J of `scores`: how far errors in a score gradient can carry."""
        _, pull_back = jax.vjp(lambda params: self.scores(params, mask), params)

        def add_state(state: Array, carried: PyTree) -> PyTree:
            rows = jnp.zeros((bound.shape[1], *bound.shape), bound.dtype).at[:, state].set(jnp.diag(bound[state]))
            return jax.tree.map(lambda x, y: x + abs(y).sum(0), carried, jax.vmap(pull_back)(rows)[0])

        return lax.fori_loop(0, len(bound), add_state, jax.tree.map(jnp.zeros_like, params))

    def probabilities(self, params: PyTree, mdp: MDP) -> Float[Array, "S A"]:
        """The policy π[s, a] that the parameters describe."""
        self.check_model(mdp)
        scores = self.scores(to_device(self.checked("params", params, mdp)), mdp.mask)
        return softmax(scores, mdp.mask) if self.has_logits else scores


def acts_as[P: "Policy"](policy: object, kind: type[P]) -> TypeGuard[P]:
    """Whether a closed form for `kind` holds for `policy`. It does not for a subclass with other scores."""
    return isinstance(policy, kind) and type(policy).scores is kind.scores
