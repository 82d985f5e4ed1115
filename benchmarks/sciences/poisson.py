"""Poisson's equation on the unit square, by a physics-informed network in float64.

The full size is the setting of Dangel, Müller and Zeinhofer (2024), and its target is
the error that they report for K-FAC.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from benchmarks import _optimizers
from benchmarks.peers import _matrices, gauss_newton, soap
from benchmarks.sciences.problem import Entrant, Problem, Program, Values, rate
from examples import pinn


def load(size: str) -> Problem:
    config, full = pinn.get_config(), size == "full"
    if full:
        config.widths, config.interior_points = (64, 64, 48, 48), 900
        config.boundary_points, config.boundary_weight = 120, 1.0
        config.cg_iterations = 16
    problem = pinn.Problem(config)

    def with_optax(tx: Any) -> tuple[Any, Any]:
        return tx.init, lambda *carry: problem.step(tx, *carry)[:2]

    def as_in_example(name: str, values: Values) -> tuple[Any, Any]:
        return with_optax(pinn.make_optimizer(name, problem, config, 1))

    def scheduled(direction: Any, values: Values) -> tuple[Any, Any]:
        descend = optax.scale_by_learning_rate(rate(values))
        return with_optax(optax.chain(direction, descend))

    def as_matrices(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[None], tree)

    def with_soap(values: Values) -> tuple[Any, Any]:
        tx = soap.scale_by_soap(as_matrices, values["momentum"], 2, orthogonal=False)
        return scheduled(
            _matrices.beside_adam(tx, _optimizers.matrices_only, 1), values
        )

    def program(entrant: Entrant) -> Program:
        def start(seed: int, values: Values) -> Any:
            params = pinn.first_params(config.widths, seed)
            # L-BFGS starts with weakly typed numbers, which would compile a step twice.
            state = jax.tree.map(
                lambda x: x.astype(x.dtype), entrant.build(values)[0](params)
            )
            return params, state, values

        def step(carry: Any) -> Any:
            params, state, values = carry
            return *entrant.build(values)[1](params, state), values

        return Program(start, jax.jit(step))

    momentum = _optimizers.Knob(0.97, (0.85, 0.93, 0.97, 0.99, 0.997))
    entrants = {
        "adaptive_kfac": Entrant(functools.partial(as_in_example, "kfac"), 500, {}),
        "gauss_newton": Entrant(lambda _: _exact(problem), 100, {}),
        "soap": Entrant(
            with_soap,
            2000,
            {"learning_rate": 0.024, "momentum": momentum.start},
            {"momentum": momentum},
        ),
        "lbfgs": Entrant(functools.partial(as_in_example, "lbfgs"), 1000, {}),
        "adam": Entrant(
            functools.partial(scheduled, optax.scale_by_adam()),
            10_000,
            {"learning_rate": 0.016},
        ),
    }
    return Problem(
        "decimal logarithm of the RMS error",
        math.log10(8e-7 if full else 5e-6),
        entrants,
        program,
        lambda carry: float(jnp.log10(problem.errors(carry[0])["rms_error"])),
    )


def _exact(problem: pinn.Problem) -> tuple[Any, Any]:
    inside, boundary = problem.batch
    scales = len(inside) ** -0.5, (problem.weight / len(boundary)) ** 0.5

    def step(params: Any, damping: Array) -> tuple[Any, Array]:
        flat, unravel = ravel_pytree(params)

        def residuals(x: Array) -> Array:
            parts = problem.residuals(unravel(x), problem.batch)
            return jnp.concatenate([scale * r for scale, r in zip(scales, parts)])

        def rows(term: int) -> Array:
            def at(x: Array, point: Array) -> Array:
                return problem.residuals(unravel(x), (point[None],) * 2)[term][0]

            each = jax.vmap(jax.grad(at), (None, 0))
            return scales[term] * each(flat, problem.batch[term])

        jacobian = jnp.concatenate([rows(0), rows(1)])
        flat, damping = gauss_newton.step(residuals, jacobian, flat, damping)
        return unravel(flat), damping

    return lambda params: jnp.ones(()), step
