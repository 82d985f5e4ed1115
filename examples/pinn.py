"""Solves a partial differential equation with a physics-informed network, in float64.

python -m examples.pinn --optimizer=gauss_newton,kfac,adam,lbfgs
python -m examples.pinn --config.equation=heat

Each equation is posed on the unit square, and its known solution gives the error.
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
VISCOSITY = 0.01 / np.pi


class Equation(NamedTuple):
    """A problem on the unit square.

    Attributes:
        residual: Maps a candidate and a point to what is zero for the solution.
        sides: Where the solution is given, each as an axis and its value.
        shock: Whether it has one at x[1] = ½, round which half the points then crowd.
    """

    solution: Field
    residual: Callable[[Field, Array], Array]
    sides: tuple[tuple[int, float], ...]
    shock: bool = False


def _waves(x: Array, counts: tuple[int, int] = (1, 1)) -> Array:
    return jnp.sin(jnp.pi * jnp.array(counts) * x).prod()


def _helmholtz(u: Field, x: Array) -> Array:
    """Δu + u = f on [-1, 1]², where the solution is sin(πx) sin(4πy)."""
    source = (1 - 17 * jnp.pi**2) * _waves(x, (2, 8))
    return jnp.trace(jax.hessian(u)(x)) / 4 + u(x) - source


def _burgers(u: Field, x: Array) -> Array:
    """∂u/∂t + u ∂u/∂x = ν ∂²u/∂x² on [-1, 1], until t = 1."""
    du = jax.grad(u)(x)
    second = jax.grad(lambda y: jax.grad(u)(y)[1])(x)[1]
    return du[0] + u(x) * du[1] / 2 - VISCOSITY * second / 4


def _cole_hopf(x: Array) -> Array:
    """Solves Burgers' equation from -sin(πx), integrating by the trapezoidal rule."""
    z = jnp.linspace(-12, 12, 201)
    angles = jnp.pi * (2 * x[1] - 1 - jnp.sqrt(4 * VISCOSITY * x[0]) * z)
    weights = jax.nn.softmax(-jnp.cos(angles) / (2 * jnp.pi * VISCOSITY) - z**2)
    return -weights @ jnp.sin(angles)


_ALL_SIDES, _START_AND_ENDS = ((0, 0), (0, 1), (1, 0), (1, 1)), ((0, 0), (1, 0), (1, 1))
EQUATIONS = {
    "poisson": Equation(
        _waves,
        lambda u, x: jnp.trace(jax.hessian(u)(x)) + 2 * jnp.pi**2 * _waves(x),
        _ALL_SIDES,
    ),
    "heat": Equation(
        lambda x: jnp.exp(-(jnp.pi**2) * x[0] / 4) * jnp.sin(jnp.pi * x[1]),
        lambda u, x: jax.grad(u)(x)[0] - jax.hessian(u)(x)[1, 1] / 4,
        _START_AND_ENDS,
    ),
    "burgers": Equation(_cole_hopf, _burgers, _START_AND_ENDS, shock=True),
    "helmholtz": Equation(lambda x: _waves(x, (2, 8)), _helmholtz, _ALL_SIDES),
}


def first_params(widths: Sequence[int], seed: int, inputs: int = 2) -> Any:
    rng = np.random.default_rng(seed)
    return [
        {"kernel": jnp.array(rng.normal(size=(m, n)) / m**0.5), "bias": jnp.zeros(n)}
        for m, n in itertools.pairwise((inputs, *widths, 1))
    ]


def network(params: Any, x: Array) -> Array:
    x = 2 * x - 1
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return (x @ params[-1]["kernel"] + params[-1]["bias"])[0]


class Problem:
    """An equation, and the points to fit it at."""

    def __init__(self, config: Any) -> None:
        self.equation, self.weight = EQUATIONS[config.equation], config.boundary_weight
        self._counts = config.interior_points, config.boundary_points
        self._key = jax.random.key(config.seed)
        self._test_points = jnp.array(np.random.default_rng(0).random((9000, 2)))
        self._exact = jax.jit(jax.vmap(self.equation.solution))(self._test_points)
        self.error = jax.jit(self._error)

    def batch(self, number: Any) -> tuple[Array, Array, Array]:
        """Draws points inside, and points on the boundary with the solution there."""
        key, (n, m) = jax.random.fold_in(self._key, number), self._counts
        inside, boundary = jnp.split(jax.random.uniform(key, (n + m, 2)), [n])
        if self.equation.shock:
            inside = inside.at[::2, 1].set(0.5 + 4 * (inside[::2, 1] - 0.5) ** 3)
        axes, values = np.resize(self.equation.sides, (m, 2)).T
        boundary = jnp.where(axes[:, None] == np.arange(2), values[:, None], boundary)
        return inside, boundary, jax.vmap(self.equation.solution)(boundary)

    def residuals(self, params: Any, batch: Any) -> tuple[Array, Array]:
        def u(x: Array) -> Array:
            return network(params, x)

        inside = jax.vmap(lambda x: self.equation.residual(u, x))(batch[0])
        return inside, jax.vmap(u)(batch[1]) - batch[2]

    def loss_fn(self, params: Any, batch: Any) -> Array:
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        inside, boundary = map(losses.l2_loss, self.residuals(params, batch))
        return inside.mean() + self.weight * boundary.mean()

    def _error(self, params: Any) -> Array:
        """Returns the relative L2 error."""
        found = jax.vmap(network, (None, 0))(params, self._test_points)
        return jnp.linalg.norm(found - self._exact) / jnp.linalg.norm(self._exact)

    def step(self, tx: Any, params: Any, state: Any, batch: Any) -> tuple[Any, ...]:
        """Returns the new parameters and state, and the loss before the step."""
        loss, grads = jax.value_and_grad(self.loss_fn)(params, batch)
        # K-FAC: it needs `batch=`. The other keywords are for L-BFGS's line search.
        search = {"value": loss, "grad": grads, "value_fn": self.loss_fn}
        updates, state = tx.update(grads, state, params, batch=batch, **search)
        return optax.apply_updates(params, updates), state, loss


def make_optimizer(run: runs.Run, problem: Problem) -> Any:
    # K-FAC: these two need no rate, and choose their own steps.
    if run.optimizer == "gauss_newton":
        return kfac_lite.gauss_newton(problem.loss_fn, problem.batch(0))
    if run.optimizer == "kfac":
        iterations = run.config.cg_iterations if run.config.cg_iterations > 1 else None
        return kfac_lite.adaptive_kfac(
            problem.loss_fn, problem.batch(0), cg_iterations=iterations
        )
    if run.optimizer == "lbfgs":
        return optax.lbfgs(memory_size=50)
    rate = baselines.warmup_cosine(run.config.learning_rate.adam, run.length)
    return baselines.adam(rate)


def train(run: runs.Run) -> None:
    problem = Problem(run.config)
    tx = make_optimizer(run, problem)
    # The others remember curvature from step to step, and so keep their first points.
    fresh = run.optimizer in ("gauss_newton", "adam")

    def init() -> runs.State:
        params = first_params(run.config.widths, run.config.seed)
        return runs.State(jnp.zeros((), int), params, tx.init(params))

    def train_step(state: runs.State) -> tuple[runs.State, runs.Trace]:
        batch = problem.batch(state.batches)
        params, opt_state, loss = problem.step(tx, state.params, state.opt_state, batch)
        state = runs.State(state.batches + fresh, params, opt_state)
        return state, runs.Trace({"loss": loss})

    state = run.start(init)
    step = run.compile(train_step, state)
    for _ in run.steps():
        state, trace = step(state)
        run.add(trace)
        if run.is_due:
            run.log(state, {"relative_error": problem.error(state.params)})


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
    optimizers = "gauss_newton", "kfac", "adam", "lbfgs"
    cli.define_flags(get_config(), 300, optimizers, many_devices=False)
    cli.FLAGS.set_default("optimizer", "gauss_newton")


def main() -> dict[str, runs.Run]:
    cli.start(equation=EQUATIONS)
    plotted = "loss", "relative_error"
    with jax.enable_x64():
        return runs.compare("pinn", train, None, plotted, resumable=False)


if __name__ == "__main__":
    cli.run(define_flags, main)
