"""Lithium hydride to chemical accuracy, by variational Monte Carlo.

The small size is helium. Everyone has the example's network, sampler and clipping.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

import kfac_lite
from benchmarks._optimizers import Knob
from benchmarks.peers import spring
from benchmarks.sciences.problem import Entrant, Problem, Program, Values, rate
from examples import vmc


def load(size: str, width: int = 0) -> Problem:
    """With a `width`, the two forms of SPRING are only timed."""
    config = vmc.get_config()
    if size == "full":
        config.system, config.batch_size = "LiH", 1024
        config.width = width or config.width
    problem = vmc.Problem(config)

    def program(entrant: Entrant) -> Program:
        def start(seed: int, values: Values) -> vmc.Carry:
            init = entrant.build(values)[0]
            return problem.start(lambda params: (init(params), values), seed)

        def update(params: Any, state: Any, *walkers: Array) -> tuple[Any, Any]:
            params, own = entrant.build(state[1])[1](params, state[0], *walkers)
            return params, (own, state[1])

        return Program(_precise(start), _precise(lambda x: problem.step(update, x)[0]))

    measure = _precise(lambda x: problem.measure(x, 2 * config.measurements)[0])

    def score(carry: vmc.Carry) -> float:
        return float(measure(carry._replace(state=()))) - problem.system.energy

    def entrant(build: Any, knobs: Any = (), **start: float) -> Entrant:
        steps = 250 if size == "full" else 200
        return Entrant(functools.partial(build, problem), steps, start, dict(knobs))

    momentum = {"momentum": Knob(0.8, (0.0, 0.5, 0.8, 0.9, 0.97, 0.99, 0.997))}
    springs = {"learning_rate": 0.64, "momentum": 0.8, "damping": 1e-3, "norm": 1e-3}
    entrants = {
        "gauss_newton": entrant(_gauss_newton, momentum, **springs),
        "spring": entrant(_spring, momentum, **springs),
    }
    if not width:
        entrants["kfac"] = entrant(_kfac, learning_rate=0.04, damping=0.1)
        entrants["kfac_jax"] = entrant(
            _kfac_jax, learning_rate=0.1, damping=1e-3, norm=1e-3
        )
    targets = {} if width else {"chemical accuracy": vmc.CHEMICAL_ACCURACY}
    return Problem(targets, entrants, program, score)


def _precise(function: Any) -> Any:
    """Compiles with the full precision that a Laplacian needs."""
    return jax.jit(jax.default_matmul_precision("highest")(function))


def _kfac(problem: vmc.Problem, values: Values) -> tuple[Any, vmc.Update]:
    tx = kfac_lite.kfac(
        rate(values), problem.fisher, problem.example, damping=values["damping"]
    )
    return tx.init, functools.partial(problem.update, tx)


def _gauss_newton(problem: vmc.Problem, values: Values) -> tuple[Any, vmc.Update]:
    tx = kfac_lite.gauss_newton(
        problem.covariance,
        problem.example,
        learning_rate=rate(values),
        damping=values["damping"],
        momentum=values["momentum"],
        norm_constraint=values["norm"],
    )
    return tx.init, functools.partial(problem.update, tx)


def _kfac_jax(problem: vmc.Problem, values: Values) -> tuple[Any, vmc.Update]:
    """It has FermiNet's settings, but for the values that are tuned."""
    import kfac_jax

    def loss_fn(params: Any, batch: Any) -> Array:
        log_psi = problem.log_psi(params, batch[0])
        kfac_jax.register_normal_predictive_distribution(log_psi[:, None])
        return 2 * jnp.mean(batch[1] * log_psi)

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(loss_fn),
        l2_reg=0.0,
        learning_rate_schedule=rate(values),
        momentum_schedule=lambda step: 0.0,
        damping_schedule=lambda step: values["damping"],
        norm_constraint=values["norm"],
        curvature_ema=0.95,
        inverse_update_period=1,
        num_burnin_steps=0,
        estimation_mode="fisher_exact",
    )
    key = jax.random.key(0)  # The exact Fisher draws nothing.

    def init(params: Any) -> Any:
        return optimizer.init(params, key, problem.example)

    def update(params: Any, state: Any, *batch: Array) -> tuple[Any, Any]:
        init(params)  # It finds the layers here. The unused state is compiled away.
        return optimizer.step(params, state, key, batch=batch, global_step_int=0)[:2]

    return init, update


def _spring(problem: vmc.Problem, values: Values) -> tuple[Any, vmc.Update]:
    def init(params: Any) -> Any:
        return jnp.zeros(optax.tree.size(params)), jnp.zeros((), jnp.int32)

    def update(params: Any, state: Any, walkers: Array, centred: Array) -> Any:
        flat, unravel = ravel_pytree(params)
        score = jax.grad(lambda x, walker: problem.log_psi(unravel(x), walker))
        scores = jax.vmap(score, (None, 0))(flat, walkers)
        direction = spring.direction(
            scores, centred, state[0], values["damping"], values["momentum"]
        )
        longest = values["norm"] ** 0.5 / jnp.linalg.norm(direction)
        length = jnp.minimum(rate(values)(state[1]), longest)
        params = optax.tree.add_scale(params, length, unravel(direction))
        return params, (direction, state[1] + 1)

    return init, update
