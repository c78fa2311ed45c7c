import itertools

import jax
import numpy as np
import pytest
from models import assert_is_the_same_run

import mdpgrad as mg
from mdpgrad.linear import choice
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.sweeps.family import Family
from mdpgrad.sweeps.sources import ModelFamily, SharedModel


def sweep_matches_optimize(family, seeds, checked, **options):
    runs = mg.sweep(family, steps=4, seed=seeds, step_size=0.5, progress=False, **options)
    for seed in checked:
        run = runs.sel(seed=seed).isel(barrier=-1, missing_dims="ignore")
        assert_is_the_same_run(run, family(mg.model_key(seed)), steps=4)
    return runs


@pytest.mark.parametrize(
    ("S", "seeds", "barriers", "compiled"), [(6, 5, 2, False), (6, 37, 1, True), (60, 9, 1, True), (60, 3, 7, False)]
)
def test_a_function_gives_one_model_per_seed(S, seeds, barriers, compiled):
    def family(key):
        return mg.envs.garnet(key, S, 2, 3, gamma=0.9)

    options = {"barrier": np.arange(barriers) / 10, "batch_size": None if barriers == 1 else 4}
    runs = sweep_matches_optimize(
        jax.jit(family) if compiled else family, range(2, 2 + seeds), [2, 3, seeds + 1], **options
    )
    assert len(np.unique(runs.value[:, 0, 0] + runs.gap[:, 0, 0])) == seeds


def test_models_with_different_patterns_share_their_compiled_programs(compilations):
    for seeds in (range(8), range(8, 20)):
        compilations.clear()
        mg.sweep(lambda key: mg.envs.garnet(key, 70, 2, 1, gamma=0.9), steps=2, seed=seeds)
    assert not compilations


def bandit_values(reward, wrap=lambda family: family):
    """With one action that pays `reward(key)` for ever, V is twice that."""

    def family(key):
        return mg.MDP.from_arrays(np.ones((1, 1, 1)), reward(key).reshape(1, 1), gamma=0.5)

    return mg.sweep(wrap(family), steps=0, seed=range(12)).value.data[:, 0] / 2


def test_a_plain_function_is_called_for_each_seed_however_rarely_it_varies():
    rare = itertools.cycle([0.0] * 6 + [1.0] + [0.0] * 5)
    assert sorted(bandit_values(lambda _: np.array(next(rare)))) == [0] * 11 + [1]


@pytest.mark.parametrize("wrap", [lambda family: family, jax.jit])
def test_one_invalid_model_among_many_is_named(wrap):
    bad = jax.random.uniform(mg.model_key(5))
    with pytest.raises(mg.InputError, match="r is inf at state 0"):
        bandit_values(lambda key: 1 / (jax.random.uniform(key) - bad), wrap)


def test_narrow_models_share_one_plan_and_a_stray_one_is_still_solved(on_cpu):
    stray, states = jax.random.uniform(mg.model_key(70)), np.arange(120)[:, None, None]

    @jax.jit
    def corridor(key):
        draws = jax.random.uniform(key, (120, 2, 3))
        successors = (states + (5 * draws[..., :2]).astype(int) - 2) % 120
        successors = successors.at[0, 0, 0].add(50 * (jax.random.uniform(key) == stray)) % 120
        return mg.MDP.from_successors(successors, np.full((120, 2, 2), 0.5), draws[..., 2], gamma=0.9)

    models = ModelFamily(Family(corridor, np.arange(72)), "auto")
    assert [isinstance(models.alone(seed, batched=False).kernel, Elimination) for seed in (69, 70)] == [True, False]
    sweep_matches_optimize(corridor, range(72), [1, 69, 70])


def test_stacked_models_are_solved_directly_even_if_one_alone_would_be_iterated_on(monkeypatch, on_cpu):
    # The prices are fitted to one CPU, and on another iteration may win sooner.
    monkeypatch.setattr(choice, "_ITERATION_HANDICAP", 0.01)

    def family(key):
        return mg.envs.garnet(key, 47, 2, 30, gamma=0.9)

    assert ModelFamily(Family(family, np.arange(9)), "auto").typical(batched=True).kernel.is_direct
    assert not SharedModel(family(mg.model_key(0)), "auto").typical(batched=True).kernel.is_direct


def test_a_start_is_made_or_checked_for_each_seeds_own_mask():
    def family(key):
        mask = (jax.random.uniform(key, (5, 3)) < 0.6).at[:, 0].set(True)
        return mg.envs.garnet(key, 5, 3, 2, gamma=0.9).replace(mask=mask)

    options = {"steps": 0, "seed": range(4), "method": mg.methods.ProjectedGradient()}
    masks = np.stack([family(mg.model_key(seed)).mask for seed in range(4)])
    uniform = masks / masks.sum(2, keepdims=True)
    np.testing.assert_allclose(mg.sweep(family, init="uniform", **options).params, uniform)
    with pytest.raises(mg.InputError, match="init sums to"):
        mg.sweep(family, init=uniform[0], **options)
