"""Solves a partial differential equation with a physics-informed network, in float64.

python -m examples.pinn --optimizer=kfac,adam,lbfgs
python -m examples.pinn --config.equation=heat

"poisson" is -Δu = f on the unit square, and "heat" is ∂u/∂t = Δu / 4 on the unit
interval until t = 1. Both have known solutions, which give the error.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags
from jax import Array

import kfac_lite
from examples import _cli, _compare
from kfac_lite import baselines, losses

Field = Callable[[Array], Array]


class Equation(NamedTuple):
    """A problem on the unit square.

    Attributes:
        residual: Maps a candidate and a point to what is zero for the solution.
        sides: Where the solution is given, each as an axis and its value.
    """

    solution: Field
    residual: Callable[[Field, Array], Array]
    sides: tuple[tuple[int, float], ...]


def _waves(x: Array) -> Array:
    return jnp.sin(jnp.pi * x).prod()


EQUATIONS = {
    "poisson": Equation(
        _waves,
        lambda u, x: jnp.trace(jax.hessian(u)(x)) + 2 * jnp.pi**2 * _waves(x),
        ((0, 0), (0, 1), (1, 0), (1, 1)),
    ),
    "heat": Equation(
        lambda x: jnp.exp(-(jnp.pi**2) * x[0] / 4) * jnp.sin(jnp.pi * x[1]),
        lambda u, x: jax.grad(u)(x)[0] - jax.hessian(u)(x)[1, 1] / 4,
        ((0, 0), (1, 0), (1, 1)),
    ),
}


def first_params(widths: Sequence[int], seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return [
        {"kernel": jnp.array(rng.normal(size=(m, n)) / m**0.5), "bias": jnp.zeros(n)}
        for m, n in itertools.pairwise((2, *widths, 1))
    ]


def network(params: Any, x: Array) -> Array:
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return (x @ params[-1]["kernel"] + params[-1]["bias"])[0]


class Problem:
    """An equation, with a network to start from and the points to fit it at."""

    def __init__(self, config: Any) -> None:
        self.equation, self.weight = EQUATIONS[config.equation], config.boundary_weight
        self.params = first_params(config.widths, config.seed)
        rng = np.random.default_rng([config.seed, 1])
        boundary = rng.random((config.boundary_points, 2))
        for i, point in enumerate(boundary):
            axis, value = self.equation.sides[i % len(self.equation.sides)]
            point[axis] = value
        self.batch = (
            jnp.array(rng.random((config.interior_points, 2))),
            jnp.array(boundary),
        )
        self._test_points = jnp.array(rng.random((9000, 2)))
        self.errors = jax.jit(self._errors)

    def residuals(self, params: Any, batch: Any) -> tuple[Array, Array]:
        def u(x: Array) -> Array:
            return network(params, x)

        inside = jax.vmap(lambda x: self.equation.residual(u, x))(batch[0])
        return inside, jax.vmap(lambda x: u(x) - self.equation.solution(x))(batch[1])

    def loss_fn(self, params: Any, batch: Any) -> Array:
        inside, boundary = self.residuals(params, batch)
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        return (
            losses.l2_loss(inside).mean()
            + self.weight * losses.l2_loss(boundary).mean()
        )

    def _errors(self, params: Any) -> dict[str, Array]:
        exact = jax.vmap(self.equation.solution)(self._test_points)
        found = jax.vmap(network, (None, 0))(params, self._test_points)
        rms = jnp.sqrt(jnp.mean((found - exact) ** 2))
        return {
            "loss": self.loss_fn(params, self.batch),
            "relative_error": rms / jnp.sqrt(jnp.mean(exact**2)),
            "rms_error": rms,
        }


def make_step(name: str, tx: Any, problem: Problem) -> Callable[[Any, Any], Any]:
    def step(carry: Any, batch: Any) -> Any:
        params, state = carry

        def loss(params: Any) -> Array:
            return problem.loss_fn(params, batch)

        value, grads = jax.value_and_grad(loss)(params)
        # K-FAC: it needs `batch=`. The other keywords are for L-BFGS's line search.
        extra = {"value": value, "grad": grads, "value_fn": loss}
        extra = extra if name == "lbfgs" else {"batch": batch}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def solve(
    name: str, tx: Any, problem: Problem, steps: int, every: int
) -> _compare.History:
    step = jax.jit(make_step(name, tx, problem))

    def evaluate(carry: Any) -> dict[str, Array]:
        return problem.errors(carry[0])

    # L-BFGS starts with weakly typed numbers, which would compile the step twice.
    start = jax.tree.map(
        lambda x: x.astype(x.dtype), (problem.params, tx.init(problem.params))
    )
    return _compare.train(name, step, start, evaluate, steps, every, [problem.batch])[1]


def get_config() -> Any:
    return _cli.config(
        equation="poisson",
        widths=(32, 32),
        interior_points=400,
        boundary_points=128,
        boundary_weight=100.0,
        cg_iterations=1,
        learning_rate={"adam": 1e-2},
        eval_every=100,
    )


def make_optimizer(name: str, problem: Problem, config: Any, steps: int) -> Any:
    if name == "kfac":
        # K-FAC: on a fixed set of points it needs no rate, and chooses its own steps.
        iterations = config.cg_iterations if config.cg_iterations > 1 else None
        return kfac_lite.adaptive_kfac(
            problem.loss_fn, problem.batch, cg_iterations=iterations
        )
    if name == "lbfgs":
        return optax.lbfgs(memory_size=50)
    return baselines.adam(baselines.warmup_cosine(config.learning_rate.adam, steps))


def main(argv: Sequence[str]) -> dict[str, _compare.History]:
    names = ("kfac", "adam", "lbfgs")
    options = _cli.parse(
        argv, __doc__, flags.FlagValues(), get_config(), 3000, names, resumable=False
    )
    config, folder = options.config, _compare.make_folder(options.workdir)
    _cli.check_choice("--config.equation", config.equation, list(EQUATIONS))
    histories = {}
    with jax.enable_x64():
        problem = Problem(config)
        print(f"Model: {optax.tree.size(problem.params):,} parameters")
        for name in options.optimizers:
            tx = make_optimizer(name, problem, config, options.steps)
            histories[name] = solve(name, tx, problem, options.steps, config.eval_every)
    _compare.report("pinn", histories, "relative_error", folder)
    return histories


if __name__ == "__main__":
    with _cli.plain_errors():
        main(sys.argv)
