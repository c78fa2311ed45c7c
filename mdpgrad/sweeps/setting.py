"""One setting of a sweep: the runs that differ only in their seeds and other plain numbers."""

import dataclasses

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import PyTree
from mdpgrad.driver.result import Result
from mdpgrad.driver.run import Run, prepare
from mdpgrad.driver.settings import checked_init
from mdpgrad.model.checks import Checks
from mdpgrad.model.mdp import start_distribution
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.sources import Models, Prepared, SharedModel

#: The arguments that give the models and their kernels.
MODEL_ARGUMENTS = ("mdp", "solver", "criterion")


class Setting:
    """It is checked as one run with the largest of each number. `member` is its model's position among `models`."""

    def __init__(self, grid: Grid, runs: np.ndarray, steps: int, models: Models, member: int | None) -> None:
        self._grid, self.runs, self.models, self.member = grid, runs, models, member
        keywords: dict[str, PyTree] = {
            name: grid.at(name, runs).max().item() if name in grid.numbers else grid.at(name, runs[0])
            for name in grid.arguments.keys() - set(MODEL_ARGUMENTS)
        }
        self.gamma, self.method, init = keywords.pop("gamma"), keywords["method"], keywords["init"]
        if self.gamma is not None and not models.first.has_episodes:
            raise InputError("the average reward has no discount, so leave gamma out")
        if isinstance(init, Result):
            raise InputError(
                "a sweep goes on from its checkpoint; to start from a result's parameters, pass its params"
            )
        mu = start_distribution(Checks(), models.first, keywords["mu"])
        if models.is_shared and np.array_equal(mu, models.first.start):
            keywords["mu"] = None  # one solve then serves both the gradient and the recorded gap
        self._keywords: dict[str, PyTree] = keywords | {"steps": steps}
        model = models.alone(grid.numbers["seed"][0] if member is None else np.int64(member), batched=False)
        model = model if self.gamma is None else model.with_discount(Checks().discount(self.gamma, model.mdp.dtype))
        self.run = prepare(model.given, model.mdp, model.kernel, **self._keywords)
        self.policy = self.method.default_policy() if keywords["policy"] is None else keywords["policy"]
        if not models.is_shared and member is None and not self.policy.has_logits and jax.tree.leaves(init):
            for mdp in models:  # probabilities that fit one seed's mask need not fit another's
                checked_init(init, self.policy, mdp)

    def retraced(self, model: Prepared) -> Run:
        """With its own numbers, but for the layout and the kernels of a batch's `model`."""
        own = model if self.member is None else self.models.alone(np.int64(self.member), batched=False)
        mdp = dataclasses.replace(own.mdp, gamma=self.run.problem.mdp.gamma)
        return prepare(own.given, mdp, model.kernel, **self._keywords)

    def on_its_own(self) -> Run:
        """As if its model were stacked with no other. That depends on the number of seeds, which may yet grow."""
        if self.member is None:
            return self.run
        model = SharedModel(*(self._grid.at(name, self.runs[0]) for name in MODEL_ARGUMENTS))
        return Setting(self._grid, self.runs, self._keywords["steps"], model, None).run
