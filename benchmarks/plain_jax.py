"""What a researcher would write without mdpgrad: the first baseline."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def values(pi: Array, P: Array, r: Array, gamma: Array) -> Array:
    return jnp.linalg.solve(jnp.eye(len(r)) - gamma * jnp.einsum("sa,sat->st", pi, P), (pi * r).sum(1))


def objective(logits: Array, P: Array, r: Array, mu: Array, gamma: Array, barrier: Array) -> Array:
    log_pi = jax.nn.log_softmax(logits)
    return mu @ values(jnp.exp(log_pi), P, r, gamma) + barrier * log_pi.mean()


def value_and_gradient(to_logits: Callable[[Any], Array], theta: Any, *problem: Array) -> tuple[Array, Any]:
    return jax.value_and_grad(lambda theta: objective(to_logits(theta), *problem))(theta)


def gradient(to_logits: Callable[[Any], Array], theta: Any, *problem: Array) -> Any:
    return value_and_gradient(to_logits, theta, *problem)[1]


def evaluation(pi: Array, P: Array, r: Array, mu: Array, gamma: Array) -> tuple[Array, ...]:
    """V, Q, the advantage, the value, the visits and both occupancies, from one factorisation."""
    matrix = jnp.eye(len(r)) - gamma * jnp.einsum("sa,sat->st", pi, P)
    v, pull_back = jax.vjp(functools.partial(jnp.linalg.solve, matrix), (pi * r).sum(1))
    q, (visits,) = r + gamma * P @ v, pull_back(mu)
    return v, q, q - v[:, None], mu @ v, visits, (1 - gamma) * visits, (1 - gamma) * visits[:, None] * pi


def optimum(P: Array, r: Array, gamma: Array, entropy: float = 0) -> Array:
    """V* by policy iteration."""

    def greedy(q: Array) -> Array:
        return jax.nn.softmax(q / entropy) if entropy else jax.nn.one_hot(q.argmax(1), q.shape[1])

    def improve(carry: tuple) -> tuple:
        pi = carry[0]
        v = values(pi, P, r - entropy * jnp.log(pi) if entropy else r, gamma)
        better = greedy(r + gamma * P @ v)
        return better, v, abs(better - pi).max() > 1e-7

    return lax.while_loop(lambda carry: carry[2], improve, (greedy(r), r[:, 0], True))[1]


def backward_induction(P: Array, r: Array, gamma: Array, horizon: int) -> tuple[Array, Array]:
    """The values and the best actions at each time."""

    def earlier(v: Array, _: None) -> tuple:
        q = r + gamma * P @ v
        return q.max(1), (q.max(1), q.argmax(1))

    return lax.scan(earlier, jnp.zeros(len(r)), length=horizon, reverse=True)[1]


def rollout(key: Array, pi: Array, P: Array, r: Array, mu: Array, horizon: int, episodes: int) -> tuple[Array, ...]:
    """States, actions and rewards."""

    def step(state: Array, keys: Array) -> tuple:
        action = jax.random.choice(keys[0], r.shape[1], p=pi[state])
        return jax.random.choice(keys[1], len(r), p=P[state, action]), (state, action, r[state, action])

    def episode(keys: Array) -> tuple[Array, ...]:
        return lax.scan(step, jax.random.choice(keys[0, 0], len(r), p=mu), keys[1:])[1]

    return jax.vmap(episode)(jax.random.split(key, (episodes, horizon + 1, 2)))


def mlp(theta: list[dict[str, Array]]) -> Array:
    first, last = theta
    return jnp.tanh(first["weight"] + first["bias"]) @ last["weight"] + last["bias"]


def natural_direction(theta: Array, P: Array, r: Array, mu: Array, gamma: Array, barrier: Array) -> Array:
    v = values(jnp.exp(jax.nn.log_softmax(theta)), P, r, gamma)
    return (r + gamma * P @ v - v[:, None]) / (1 - gamma)


def optimizer(rule: str, to_logits: Callable[[Any], Array], steps: int, step_size: float) -> Callable[..., Any]:
    """One run, `(theta, P, r, mu, gamma, barrier) -> theta`, by "gradient", "adam" or "natural"."""
    import optax  # which would count towards the start-up of the others

    direction = natural_direction if rule == "natural" else functools.partial(gradient, to_logits)
    scaling = optax.scale_by_adam() if rule == "adam" else optax.identity()

    def run(theta: Any, *problem: Array) -> Any:
        def step(carry: tuple, _: None) -> tuple:
            theta, state = carry
            move, state = scaling.update(direction(theta, *problem), state)
            return (jax.tree.map(lambda x, slope: x + step_size * slope, theta, move), state), None

        return lax.scan(step, (theta, scaling.init(theta)), length=steps)[0][0]

    return run


def line_search(steps: int, theta: Array, *problem: Array) -> Array:
    """Gradient ascent with the rule of mdpgrad's default search, so that both sides take the same steps.

    It judges a gain by the difference of two objectives, which is cheaper and suffices with a barrier.
    """

    def step(carry: tuple, _: None) -> tuple:
        theta, value, slope, length = carry
        rate, rounding = (slope**2).sum(), 1e-15 * abs(value)

        def trial(length: Array) -> tuple:
            moved = theta + length * slope
            return moved, *value_and_gradient(lambda x: x, moved, *problem), length

        def excess(share: float, point: tuple) -> Array:
            return point[1] - value - share * point[3] * rate

        first = trial(jnp.minimum(length, 2 ** jnp.floor(0.5 - jnp.log2(abs(slope).max()))))
        found = lax.while_loop(lambda point: excess(0.25, point) < -rounding, lambda point: trial(point[3] / 2), first)
        return (*found[:3], jnp.where(excess(0.7, found) > rounding, 2 * found[3], found[3])), None

    start = (theta, *value_and_gradient(lambda x: x, theta, *problem), jnp.inf)
    return lax.scan(step, start, length=steps)[0][0]
