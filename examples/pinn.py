"""Solves a partial differential equation with a physics-informed network, in float64.

python -m examples.pinn --optimizer=kfac,adam,lbfgs
python -m examples.pinn --config.equation=heat

"poisson" is -Δu = f on the unit square, and "heat" is ∂u/∂t = Δu / 4 on the unit
interval until t = 1. Both have known solutions, which give the error.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import kfac_lite
from examples import cli, runs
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
    """An equation, and the points to fit it at."""

    def __init__(self, config: Any) -> None:
        self.equation, self.weight = EQUATIONS[config.equation], config.boundary_weight
        rng = np.random.default_rng([config.seed, 1])
        boundary = rng.random((config.boundary_points, 2))
        for i, point in enumerate(boundary):
            axis, value = self.equation.sides[i % len(self.equation.sides)]
            point[axis] = value
        inside = rng.random((config.interior_points, 2))
        self.batch = jnp.array(inside), jnp.array(boundary)
        self._test_points = jnp.array(rng.random((9000, 2)))
        self.errors = jax.jit(self._errors)

    def residuals(self, params: Any, batch: Any) -> tuple[Array, Array]:
        def u(x: Array) -> Array:
            return network(params, x)

        inside = jax.vmap(lambda x: self.equation.residual(u, x))(batch[0])
        return inside, jax.vmap(lambda x: u(x) - self.equation.solution(x))(batch[1])

    def loss_fn(self, params: Any, batch: Any) -> Array:
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        inside, boundary = map(losses.l2_loss, self.residuals(params, batch))
        return inside.mean() + self.weight * boundary.mean()

    def _errors(self, params: Any) -> dict[str, Array]:
        exact = jax.vmap(self.equation.solution)(self._test_points)
        found = jax.vmap(network, (None, 0))(params, self._test_points)
        rms = jnp.sqrt(jnp.mean((found - exact) ** 2))
        return {"relative_error": rms / jnp.sqrt(jnp.mean(exact**2)), "rms_error": rms}

    def step(self, tx: Any, params: Any, state: Any) -> tuple[Any, Any, Array]:
        """Returns the new parameters and state, and the loss before the step."""
        loss, grads = jax.value_and_grad(self.loss_fn)(params, self.batch)
        # K-FAC: it needs `batch=`. The other keywords are for L-BFGS's line search.
        search = {"value": loss, "grad": grads, "value_fn": self.loss_fn}
        updates, state = tx.update(grads, state, params, batch=self.batch, **search)
        return optax.apply_updates(params, updates), state, loss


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


def train(run: runs.Run) -> None:
    problem = Problem(run.config)
    tx = make_optimizer(run.optimizer, problem, run.config, run.length)

    def init() -> runs.State:
        params = first_params(run.config.widths, run.config.seed)
        return runs.State(None, params, tx.init(params))

    def train_step(state: runs.State) -> tuple[runs.State, runs.Trace]:
        params, opt_state, loss = problem.step(tx, state.params, state.opt_state)
        return runs.State(None, params, opt_state), runs.Trace({"loss": loss})

    state = run.start(init)
    step = run.compile(train_step, state)
    for _ in run.steps():
        state, trace = step(state)
        run.add(trace)
        if run.is_due:
            run.log(state, problem.errors(state.params))


def get_config() -> Any:
    return cli.config(
        equation="poisson",
        widths=(32, 32),
        interior_points=400,
        boundary_points=128,
        boundary_weight=100.0,
        cg_iterations=1,
        learning_rate={"adam": 1e-2},
        eval_every=100,
    )


def define_flags() -> None:
    cli.define_flags(get_config(), 3000, ("kfac", "adam", "lbfgs"), many_devices=False)


def main() -> dict[str, runs.Run]:
    cli.start(equation=EQUATIONS)
    plotted = "loss", "relative_error"
    with jax.enable_x64():
        return runs.compare("pinn", train, None, plotted, resumable=False)


if __name__ == "__main__":
    cli.run(define_flags, main)
