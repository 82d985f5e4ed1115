"""Equations for physics-informed networks: `examples.pinn`'s, and periodic waves."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

import kfac_lite
from benchmarks import _optimizers, _waves
from benchmarks._optimizers import Knob
from benchmarks.peers import _matrices, gauss_newton, soap
from benchmarks.sciences.problem import Entrant, Problem, Program, Values, rate
from examples import pinn

# Everyone races to the first error, and those without a schedule go on to the second.
TARGETS = {
    "poisson": (1e-4, 1e-7),
    "burgers": (1e-4, 2e-6),
    "helmholtz": (1e-4, 1e-5),
    "kdv": (1e-4, 1e-6),
    "allen-cahn": (1e-4, 1e-5),
    "burgers-0.01": (1e-4, 1e-9),
    "burgers-0.01-float32": (1e-4, 4e-7),
    "kuramoto": (1e-2, 1e-4),
}
# The network's widths and the number of points: on the unit square, and for the waves.
_SQUARE, _PERIODIC = ((40,) * 5, 3072), ((64,) * 4, 4096)
# Many digits of a steep front take more points than parameters.
_FRONT = (32,) * 4, 16_384


class _WaveProblem(pinn.Problem):
    def __init__(self, config: Any, wave: _waves.Wave) -> None:
        super().__init__(config)
        self._wave = wave
        self._reference = [*map(jnp.array, _waves.reference(wave))]

    def batch(self, number: Any) -> Any:
        key = jax.random.fold_in(self._key, number)
        return *_waves.draw(key, sum(self._counts)), 0

    def residuals(self, params: Any, batch: Any) -> tuple[Array, Array]:
        return self._wave.residuals(self._solution(params), batch[:2])

    def _error(self, params: Any) -> Array:
        return _waves.error(self._solution(params), *self._reference)

    def _solution(self, params: Any) -> _waves.Solution:
        return lambda x: pinn.network(params, (_waves.periodic(x) + 1) / 2)


def load(name: str, size: str, widths: tuple[int, ...] = ()) -> Problem:
    """With `widths`, the exact steps are only timed. "regression" fits Poisson's u."""
    config, wave = pinn.get_config(), _waves.WAVES.get(name.removesuffix("-float32"))
    if size == "full":
        usual = _FRONT if "0.01" in name else _PERIODIC if wave else _SQUARE
        config.widths, points = (widths, 4096) if widths else usual
        config.interior_points, config.boundary_points = 7 * points // 8, points // 8
    config.widths = widths or config.widths
    config.equation = name if name in pinn.EQUATIONS else "poisson"
    problem = _WaveProblem(config, wave) if wave else pinn.Problem(config)
    if name == "regression":
        exact = problem.equation.solution
        problem.equation = problem.equation._replace(
            residual=lambda u, x: u(x) - exact(x)
        )
    loss = problem.loss_fn, jax.jit(problem.batch)(0)

    def entrant(make: Any, steps: int, fresh: bool = True, **start: float) -> Entrant:
        def build(values: Values) -> tuple[Any, Any]:
            tx = make(values)
            return tx.init, lambda params, state, number: problem.step(
                tx, params, state, problem.batch(number * fresh)
            )[:2]

        return Entrant(build, steps, start, _KNOBS)

    def program(entrant: Entrant) -> Program:
        init = jax.jit(lambda params, values: entrant.build(values)[0](params))

        def start(seed: int, values: Values) -> Any:
            params = pinn.first_params(config.widths, seed, 3 if wave else 2)
            # L-BFGS starts with weakly typed numbers, which would compile a step twice.
            state = jax.tree.map(lambda x: x.astype(x.dtype), init(params, values))
            return params, state, jnp.array(seed * 10**7, int), values

        def step(carry: Any) -> Any:
            *_, number, values = carry
            return *entrant.build(values)[1](*carry[:3]), number + 1, values

        return Program(start, step)

    entrants = {
        "gauss_newton": entrant(lambda _: kfac_lite.gauss_newton(*loss), 10_000),
        "jacobian": Entrant(functools.partial(_by_hand, problem), 10_000, {}),
    }
    if max(config.widths) > 512:  # The Jacobian would not fit.
        del entrants["jacobian"]
    if not widths:
        entrants |= {
            "adaptive_kfac": entrant(
                lambda _: kfac_lite.adaptive_kfac(*loss, cg_iterations=16),
                10_000,
                fresh=False,
            ),
            "kfac": entrant(
                lambda x: kfac_lite.kfac(rate(x), *loss), 1000, learning_rate=0.01
            ),
            "soap": entrant(_soap, 1000, learning_rate=0.012, momentum=0.99, period=10),
            "lbfgs": entrant(lambda _: optax.lbfgs(memory_size=50), 30_000, False),
        }
    return Problem(
        {} if widths else {f"{x:.0e}": math.log10(x) for x in TARGETS[name]},
        entrants,
        program,
        lambda carry: math.log10(problem.error(carry[0])),
    )


_KNOBS = {
    "momentum": Knob(0.99, (0.85, 0.93, 0.97, 0.99, 0.997)),
    "period": Knob(10, (2, 10, 40)),
}


def _soap(values: Values) -> optax.GradientTransformation:
    def as_matrices(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[None], tree)

    tx = soap.scale_by_soap(as_matrices, values["momentum"], values["period"], False)
    return optax.chain(
        _matrices.beside_adam(tx, _optimizers.matrices_only, 1),
        optax.scale_by_learning_rate(rate(values)),
    )


def _by_hand(problem: pinn.Problem, values: Values) -> tuple[Any, Any]:
    def step(params: Any, damping: Array, number: Array) -> tuple[Any, Array]:
        (flat, unravel), batch = ravel_pytree(params), problem.batch(number)
        scales = len(batch[0]) ** -0.5, (problem.weight / len(batch[1])) ** 0.5

        def residuals(x: Array) -> Array:
            parts = problem.residuals(unravel(x), batch)
            return jnp.concatenate([scale * r for scale, r in zip(scales, parts)])

        def rows(term: int, points: Array) -> Array:
            def at(x: Array, point: Array) -> Array:
                alone = point[None], point[None], 0
                return scales[term] * problem.residuals(unravel(x), alone)[term][0]

            return jax.vmap(jax.grad(at), (None, 0))(flat, points)

        inside = [rows(0, x) for x in jnp.array_split(batch[0], 4)]
        flat, damping = gauss_newton.step(
            residuals, [*inside, rows(1, batch[1])], flat, damping
        )
        return unravel(flat), damping

    return lambda params: jnp.ones(()), step
