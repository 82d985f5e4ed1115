"""Finds the ground state of an atom or a molecule, by variational Monte Carlo.

python -m examples.vmc --optimizer=kfac,adam
python -m examples.vmc --config.system=LiH --config.batch_size=2048 --all_devices

The gradient is the energy's, and the curvature is that of another function: the Fisher
information of ψ². `kfac` takes the first in `update`, and the second as its `loss_fn`.
"""

import functools
import math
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
from examples import _cli, _compare, _devices, _molecules
from kfac_lite import baselines, losses, parallel

CHEMICAL_ACCURACY = 0.0016
AXIS = "walkers"
MOVES = 10  # Of each walker, between two steps.
# Maps the parameters, the optimizer's state, the walkers and their clipped energies
# less the mean to new parameters and a new state.
Update = Callable[[Any, Any, Array, Array], tuple[Any, Any]]


class Carry(NamedTuple):
    """`total` sums the mean energy and its variance over the steps so far."""

    params: Any
    state: Any
    walkers: Array
    key: Array
    total: Array


class Problem:
    """A system, its wavefunction, and walkers that sample it, on one device or all."""

    def __init__(self, config: Any, devices: Sequence[Any]) -> None:
        self.system, self.devices = _molecules.SYSTEMS[config.system], devices
        sizes = config.width, config.layers, config.determinants
        self.model = _molecules.Wavefunction(self.system, *sizes)
        self.seed, self._count = config.seed, config.batch_size // len(devices)
        self._draw = jax.jit(self._first_carry)
        self.params, _, self.example, *_ = self._draw(jax.random.key(self.seed))
        self.axis_name = AXIS if len(devices) > 1 else None
        self._observe = self.compiled(self._each_walkers_mean)
        self._equilibrate = self.compiled(lambda carry: self.advance(carry, 500))

    def log_psi(self, params: Any, x: Array) -> Array:
        psi: Any = self.model.apply(params, x)
        return jnp.log(jnp.abs(psi))

    def fisher(self, params: Any, walkers: Array) -> Array:
        """A loss whose Gauss-Newton matrix is the covariance of log|ψ|'s gradient."""
        log_psi = self.log_psi(params, walkers)
        return losses.l2_loss(log_psi - log_psi.mean()).mean()

    def gradient(self, params: Any, walkers: Array, centred: Array) -> Any:
        """Returns that of the energy, which is 2 E[(E_L - E) ∇log|ψ|]."""
        own = jax.grad(lambda p: 2 * jnp.mean(centred * self.log_psi(p, walkers)))(
            params
        )
        return parallel.mean(own, AXIS)

    def energies(self, params: Any, walkers: Array) -> Array:
        log_psi = functools.partial(self.log_psi, params)
        return jax.vmap(lambda x: _molecules.local_energy(self.system, log_psi, x))(
            walkers
        )

    def advance(self, carry: Carry, moves: int = MOVES) -> Carry:
        key, own_key = jax.random.split(carry.key)
        log_psi = functools.partial(self.log_psi, carry.params)
        own_key = parallel.device_key(own_key, AXIS)
        walkers = _molecules.walk(self.system, log_psi, carry.walkers, own_key, moves)
        return carry._replace(walkers=walkers, key=key)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles a function of one device's share of the walkers."""

        def precise(*args: Any) -> Any:
            # A GPU's usual matrix products have too few digits for a Laplacian.
            with jax.default_matmul_precision("highest"):
                return function(*args)

        if self.axis_name is None:
            return jax.jit(precise)
        return jax.pmap(precise, AXIS, devices=self.devices)

    def first(self, tree: Any) -> Any:
        return tree if self.axis_name is None else parallel.first(tree)

    def start(self, init: Callable[[Any], Any], seed: int) -> Carry:
        """Returns new parameters, with `init`'s state and walkers that sample them."""

        def spread(tree: Any) -> Any:
            if self.axis_name is None:
                return tree
            own = [x for x in self.devices if x.process_index == jax.process_index()]
            return parallel.replicate(tree, own, axis_name=AXIS)

        carry = self._draw(jax.random.key(seed))
        return self._equilibrate(spread(carry))._replace(
            state=spread(init(carry.params))
        )

    def measure(self, carry: Carry, rounds: int) -> tuple[float, float]:
        """Returns the energy of the finished wavefunction, and its standard error.

        Walkers are independent, so the spread of their own means gives the error,
        however correlated each one's samples are.
        """
        carry, total = self._equilibrate(carry._replace(state=())), np.zeros(())
        for _ in range(rounds):
            carry, energies = self._observe(carry)
            total = total + np.asarray(self.first(energies), float)
        means = np.ravel(total) / rounds
        return float(means.mean()), float(means.std(ddof=1) / len(means) ** 0.5)

    def _first_carry(self, key: Array) -> Carry:
        params_key, walkers_key, key = jax.random.split(key, 3)
        walkers = _molecules.first_walkers(self.system, walkers_key, self._count)
        return Carry(
            self.model.init(params_key, walkers), (), walkers, key, jnp.zeros(2)
        )

    def _each_walkers_mean(self, carry: Carry) -> tuple[Carry, Array]:
        carry = self.advance(carry)
        energies = self.energies(carry.params, carry.walkers)
        return carry, jax.lax.all_gather(energies, AXIS) if self.axis_name else energies


def with_optax(problem: Problem, tx: Any) -> Update:
    def update(params: Any, state: Any, walkers: Array, centred: Array) -> Any:
        grads = problem.gradient(params, walkers, centred)
        # K-FAC: the walkers are the batch on which it measures `problem.fisher`.
        updates, state = tx.update(grads, state, params, batch=walkers)
        return optax.apply_updates(params, updates), state

    return update


def make_step(problem: Problem, update: Update) -> Callable[[Carry], Carry]:
    def step(carry: Carry) -> Carry:
        carry = problem.advance(carry)
        energies = problem.energies(carry.params, carry.walkers)
        mean = parallel.mean(energies.mean(), AXIS)
        deviations = energies - mean
        # A walker near a node of ψ has a huge energy, which would swamp the gradient.
        limit = 5 * parallel.mean(jnp.abs(deviations).mean(), AXIS)
        clipped = deviations.clip(-limit, limit)
        centred = clipped - parallel.mean(clipped.mean(), AXIS)
        params, state = update(carry.params, carry.state, carry.walkers, centred)
        variance = parallel.mean(jnp.mean(deviations**2), AXIS)
        total = carry.total + jnp.stack([mean - problem.system.energy, variance])
        return carry._replace(params=params, state=state, total=total)

    return problem.compiled(step)


def optimise(
    name: str, problem: Problem, tx: Any, steps: int, every: int
) -> tuple[Carry, _compare.History]:
    """Trains. Each row of the history has the means since the row before."""
    done, before = 0, np.zeros(2)

    def evaluate(carry: Carry) -> dict[str, float]:
        nonlocal done, before
        total, count = (
            np.asarray(problem.first(carry.total), float),
            min(every, steps - done),
        )
        (error, variance), before, done = (total - before) / count, total, done + count
        return {"energy_error": error, "variance": variance}

    step = make_step(problem, with_optax(problem, tx))
    start = problem.start(tx.init, problem.seed)
    return _compare.train(name, step, start, evaluate, steps, every)


def get_config() -> Any:
    return _cli.config(
        system="He",
        width=32,
        layers=2,
        determinants=4,
        batch_size=256,
        measurements=200,
        learning_rate={"kfac": 1e-2, "adam": 5e-3},
    )


def make_optimizer(name: str, problem: Problem, rate: optax.Schedule) -> Any:
    if name == "kfac":
        # K-FAC: its `loss_fn` gives only the curvature.
        return kfac_lite.kfac(
            rate, problem.fisher, problem.example, axis_name=problem.axis_name
        )
    return baselines.adam(rate)


def main(argv: Sequence[str]) -> dict[str, _compare.History]:
    values, about = flags.FlagValues(), "Split the walkers over all devices, with pmap."
    flags.DEFINE_bool("all_devices", False, about, flag_values=values)
    options = _cli.parse(
        argv, __doc__, values, get_config(), 1000, ("kfac", "adam"), resumable=False
    )
    config, folder = options.config, _compare.make_folder(options.workdir)
    _cli.check_choice("--config.system", config.system, list(_molecules.SYSTEMS))
    devices = _devices.choose(options.all_devices)
    _devices.check_batch(config.batch_size, 1, len(devices))
    problem = Problem(config, devices)
    _devices.say(f"Model: {optax.tree.size(problem.params):,} parameters")
    histories, lines = {}, []
    for name in options.optimizers:
        rate = baselines.warmup_cosine(config.learning_rate[name], options.steps)
        tx = make_optimizer(name, problem, rate)
        carry, histories[name] = optimise(
            name, problem, tx, options.steps, config.eval_every
        )
        energy, deviation = problem.measure(carry, config.measurements)
        error = energy - problem.system.energy
        verdict = "within" if abs(error) < CHEMICAL_ACCURACY else "not within"
        lines.append(
            f"{name}: {config.system} has {energy:.5f} ± {deviation:.5f} hartree, and "
            f"the exact energy is {problem.system.energy}: {verdict} chemical accuracy."
        )
        if not math.isfinite(energy):
            lines[-1] = f"{name} diverged. Lower --config.learning_rate.{name}."
    if _devices.is_primary():
        _compare.report("vmc", histories, "energy_error", folder)
        print("\n".join(lines))
    return histories


if __name__ == "__main__":
    with _cli.plain_errors():
        main(sys.argv)
