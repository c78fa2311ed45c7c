"""A tour of the public calls with annotations checked at run time. It prints what it found, as JSON.

`python tests/shape_tour.py mdpgrad.values mdpgrad.linear` checks those packages or modules. It needs a process of
its own, because jaxtyping's hook acts only on the first import.
"""

import dataclasses
import functools
import json
import re
import sys
import tempfile
import typing
from pathlib import Path

import beartype
import jax
import jaxtyping
import numpy as np
from beartype.door import is_bearable
from beartype.roar import BeartypeException

#: An int serves as a float, as it does for mypy.
_typechecked = beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))
checked, wrong = set(), {}


def checker(signature):
    """beartype, but it notes a wrong annotation and goes on, so that one tour finds them all.

    jaxtyping passes a stand-in with the function's signature and no body.
    """
    name = f"{signature.__module__}.{signature.__qualname__}"
    # beartype can resolve `Self` only if it is given the whole class.
    signature.__annotations__ = {
        key: hint for key, hint in signature.__annotations__.items() if hint is not typing.Self
    }
    # Wrapping the many functions that are never called here would take longer than the tour.
    wrapped = functools.cache(lambda: _typechecked(signature))

    def check(*args, **kwargs):
        # JAX builds pytrees from placeholders and from batched leaves, so `check_fields` serves for those.
        if signature.__name__ == "__init__" and jax.tree_util.is_tree_node(type(args[0])):
            return
        checked.add(name)
        try:
            wrapped()(*args, **kwargs)
        except (BeartypeException, jaxtyping.AnnotationError) as error:
            wrong.setdefault(name, re.sub(r"\x1b\[[\d;]*m|\n", "", str(error)))

    return check


def check_fields(*results):
    """The fields of what a user gets back. Each name of an axis has one length in all the `results`."""
    with jaxtyping.jaxtyped("context"):
        for result in results:
            for field, hint in typing.get_type_hints(type(result)).items():
                name, value = f"{type(result).__name__}.{field}", getattr(result, field)
                checked.add(name)
                if not is_bearable(value, hint):
                    wrong.setdefault(name, f"{value!r:.200} is not {hint}")


def tour():
    import mdpgrad as mg

    # No two axes have one length, so that a swap shows.
    sparse = mg.envs.garnet(0, 5, 3, 2, gamma=0.9)
    P = np.random.default_rng(0).dirichlet(np.ones(5), (5, 3))
    dense, theta = mg.MDP.from_arrays(P, sparse.rewards, gamma=0.9), np.zeros((5, 3))
    for mdp in (dense, sparse):
        pi, regularisers = mg.softmax(theta, mdp.mask), {"barrier": 0.1, "entropy": 0.2}
        mg.objective(theta, mdp, **regularisers)
        mg.policy_gradient(theta, mdp, **regularisers)
        check_fields(
            mdp,
            mg.evaluate(mdp, pi),
            mg.solve(mdp, entropy=0.2),
            mg.check_gradient(theta, mdp, **regularisers),
            mg.rollout(jax.random.key(0), mdp, pi, horizon=7, episodes=4),
            mg.optimize(mdp, steps=2),
        )
        theorems = (
            lambda mdp: mg.theory.barrier_certificate(mdp.rewards, mdp, barrier=mdp.gamma),
            lambda mdp: mg.theory.barrier_schedule(mdp, 0.1),
            lambda mdp: mg.theory.gradient_domination(mdp, mg.softmax(mdp.rewards)),
        )
        # Traced, since they would otherwise compute in NumPy.
        jax.eval_shape(lambda mdp, theorems=theorems: check_fields(mdp, *(each(mdp) for each in theorems)), mdp)
        mg.sweep(mdp, steps=2, seed=range(8), barrier=[0, 0.1], progress=False)
    # Tracing is enough to check shapes, and the other kernels take long to compile.
    jax.eval_shape(lambda: mg.policy_gradient(theta, sparse, solver="iterative"))
    for large in (mg.envs.chain(60), mg.envs.garnet(0, 60, 3, 30, gamma=0.9)):
        jax.eval_shape(jax.grad(mg.objective), large.rewards, large)
        jax.eval_shape(functools.partial(mg.policy_gradient, large.rewards, large))
    with tempfile.TemporaryDirectory() as folder:
        mg.save(sparse, Path(folder, "model.npz"))
        check_fields(mg.load(Path(folder, "model.npz")))


def mistakes():
    """Calls that would broadcast without complaint, and a model with its mask the wrong way round."""
    import mdpgrad as mg
    from mdpgrad.gradients.barrier import mean_divergence

    mdp = mg.envs.forest()
    mg.theory.constants.largest_ratio(mdp.start, mdp.start[:1])
    mean_divergence(mdp.rewards, mdp.rewards[:1])  # its shapes are behind a `type` alias
    check_fields(dataclasses.replace(mdp, mask=mdp.mask.T))


if __name__ == "__main__":
    with jaxtyping.install_import_hook(sys.argv[1:], "__main__.checker"):
        tour()
        found = {"wrong": dict(wrong), "checked": sorted(checked)}
        mistakes()
    print(json.dumps(found | {"mistakes": sorted(wrong.keys() - found["wrong"].keys())}, indent=1))
