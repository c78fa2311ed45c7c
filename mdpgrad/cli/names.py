"""Models and methods named on the command line."""

import ast
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mdpgrad import envs, methods
from mdpgrad.backend.errors import InputError
from mdpgrad.driver.settings import model_key
from mdpgrad.io.gymnasium_table import from_gymnasium
from mdpgrad.io.load import load
from mdpgrad.model.mdp import MDP

DEFAULT_GAMMA = 0.99


def _garnet(S: int = 20, A: int = 4, branching: int = 3, seed: int = 0, *, gamma: float = DEFAULT_GAMMA) -> MDP:
    return envs.garnet(model_key(seed), S, A, branching, gamma=gamma)


def _chain(H: int = 10, **options: Any) -> MDP:
    return envs.chain(H, **options)


def _bandit(*rewards: float, **options: Any) -> MDP:
    return envs.bandit(rewards or (1, 0), **options)


def _gridworld(rows: str, *, gamma: float = DEFAULT_GAMMA, **options: Any) -> MDP:
    return envs.gridworld(str(rows).split("/"), gamma=gamma, **options)


#: Each built-in model by how it is written.
BUILT_IN: dict[str, Callable[..., MDP]] = {
    "bandit:1,0.5,0": _bandit,
    "chain:H": _chain,
    "deep_sea:N": envs.deep_sea,
    "forest:S": envs.forest,
    "garnet:S,A,branching,seed": _garnet,
    "gridworld:S../.#G,slip=0.1": _gridworld,
    "non_concave": envs.non_concave,
    "polytope": envs.polytope,
    "river_swim:S": envs.river_swim,
}


def _literal(text: str) -> object:
    text = text.strip()
    try:
        value = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text
    return text if value is ... else value


def _from_file(path: Path, gamma: float | None, settings: Sequence[str]) -> MDP:
    options: dict[str, Any] = {}
    for key, equals, value in (setting.partition("=") for setting in settings):
        if key in ("minimize", "maximize") and not equals:
            options["minimize"] = key == "minimize"
        elif not equals:
            raise InputError(f"--read takes minimize, maximize or name=value, got {key!r}")
        elif key in ("axes", "decimal", "dtype", "encoding", "rewards"):
            options[key] = value
        elif key == "start-at":
            options["start"] = {value: 1}
        elif key in ("end-at", "ignore", "sheet"):
            options.setdefault("terminal" if key == "end-at" else key, []).append(value)
        elif path.suffix.lower() == ".npz":
            options.setdefault("keys", {})[key] = value
        else:
            options.setdefault("columns", {})[key] = int(value) if re.fullmatch(r"0|-?[1-9][0-9]*", value) else value
    return load(path, gamma=gamma, **options)


def named_model(text: str, gamma: float | None, read: Sequence[str] | None = None) -> MDP:
    """A file, or a name and its arguments, such as `garnet:50,4,3` or `FrozenLake-v1:is_slippery=false`."""
    name, _, arguments = text.partition(":")
    usage = next((usage for usage in BUILT_IN if usage.partition(":")[0] == name), None)
    if usage is None and (os.path.isfile(text) or re.fullmatch(r"([A-Za-z]:)?[^:]*\.[A-Za-z]{2,7}", text)):
        return _from_file(Path(text), gamma, read or ())
    if read:
        raise InputError("--read applies only to a file")
    if usage is None and re.match(r"[\w.]+:[A-Za-z][^=,:]*(:|$)", text):  # Gymnasium's module:Env-v0
        environment, _, arguments = arguments.partition(":")
        name = f"{name}:{environment}"
    pieces = [piece.partition("=") for piece in re.split(r",(?![^(\[]*[)\]])", arguments) if piece.strip()]
    positional = [_literal(key) for key, equals, _ in pieces if not equals]
    keywords: dict[str, Any] = {key.strip(): _literal(value) for key, equals, value in pieces if equals}
    keywords |= {} if gamma is None else {"gamma": gamma}
    if usage is None:
        if positional:
            raise InputError(f"{name} is not built in (see --help), and Gymnasium ids take name=value")
        for key, value in keywords.items():
            # Any text is true, so a misspelt "false" would quietly give the other model.
            if isinstance(value, str) and key.startswith(("is_", "fickle_")):
                raise InputError(f"{key} must be true or false, got {value!r}")
        return from_gymnasium(name, gamma=keywords.pop("gamma", DEFAULT_GAMMA), **keywords)
    try:
        return BUILT_IN[usage](*positional, **keywords)
    except TypeError:
        raise InputError(f"cannot read {text!r}; write it as {usage}") from None


def _from_optax(name: str, ready: bool = False) -> methods.Method:
    import optax

    return methods.GradientAscent(getattr(optax, name)() if ready else getattr(optax, name))


METHODS: dict[str, Callable[[], methods.Method]] = {
    "gradient": methods.GradientAscent,
    "normalized": methods.NormalizedGradient,
    "adam": lambda: _from_optax("adam"),
    "lbfgs": lambda: _from_optax("lbfgs", ready=True),
    "natural": methods.NaturalGradient,
    "projected": methods.ProjectedGradient,
    "mirror-kl": lambda: methods.MirrorDescent("kl", growing=True),
    "mirror-euclidean": lambda: methods.MirrorDescent("euclidean", growing=True),
    "trpo": methods.TRPO,
    "ppo": methods.PPO,
    "reinforce": methods.Reinforce,
}


def named_methods(texts: list[str] | None) -> methods.Method | dict[str, methods.Method]:
    """One method, or a dict if there are several."""
    names = [name.strip().lower() for text in texts or ["gradient"] for name in text.split(",")]
    if unknown := [name for name in names if name not in METHODS]:
        raise InputError(f"there is no method {unknown[0]!r}; choose from {', '.join(METHODS)}")
    return {name: METHODS[name]() for name in names} if len(names) > 1 else METHODS[names[0]]()
