"""Finds the ground state of an atom or a molecule, by variational Monte Carlo.

python -m examples.vmc --optimizer=kfac,gauss_newton,adam
python -m examples.vmc --config.system=LiH --config.batch_size=2048 --all_devices

The gradient is the energy's, and the curvature is that of another function. Our
optimizers take the first in `update`, and the second as their `loss_fn`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import kfac_lite
from examples import cli, devices, molecules, runs
from kfac_lite import baselines, losses

CHEMICAL_ACCURACY = 0.0016
MOVES, SETTLING_MOVES = 10, 500  # Of each walker, between two steps and at either end.
# Maps the parameters, the optimizer's state, the walkers and their clipped energies
# less the mean to new parameters and a new state.
Update = Callable[[Any, Any, Array, Array], tuple[Any, Any]]


class Carry(NamedTuple):
    params: Any
    state: Any
    walkers: Array
    key: Array


class Problem:
    """A system, its wavefunction, and walkers that `split` shares among devices."""

    def __init__(
        self, config: Any, split: Callable[[Array], Array] = jnp.asarray
    ) -> None:
        self.system, self.split = molecules.SYSTEMS[config.system], split
        sizes = config.width, config.layers, config.determinants
        self.model = molecules.Wavefunction(self.system, *sizes)
        walkers = jnp.ones((config.batch_size, sum(self.system.spins), 3))
        self.example = walkers, jnp.zeros(len(walkers))  # With their centred energies.

    def log_psi(self, params: Any, x: Array) -> Array:
        psi: Any = self.model.apply(params, x)
        return jnp.log(jnp.abs(psi))

    def fisher(self, params: Any, batch: Any) -> Array:
        """Its Gauss-Newton matrix is FermiNet's: ∇log|ψ|'s uncentred second moment."""
        return losses.l2_loss(self.log_psi(params, batch[0])).mean()

    def covariance(self, params: Any, batch: Any) -> Array:
        """Its Gauss-Newton matrix is centred, and its gradient is half the energy's."""
        log_psi = self.log_psi(params, batch[0])
        change = log_psi - jax.lax.stop_gradient(log_psi)
        return losses.l2_loss(change - change.mean(), -batch[1]).mean()

    def advance(self, carry: Carry, moves: int) -> tuple[Carry, Array]:
        """Moves the walkers, and returns their local energies too."""
        key, own_key = jax.random.split(carry.key)
        log_psi = functools.partial(self.log_psi, carry.params)
        walkers = self.split(carry.walkers)
        walkers = molecules.walk(self.system, log_psi, walkers, own_key, moves)
        energy = functools.partial(molecules.local_energy, self.system, log_psi)
        return carry._replace(walkers=walkers, key=key), jax.vmap(energy)(walkers)

    def start(self, init: Callable[[Any], Any], seed: Any) -> Carry:
        """Returns new parameters, with `init`'s state and walkers that sample them."""
        params_key, walkers_key, key = jax.random.split(jax.random.key(seed), 3)
        walkers = molecules.first_walkers(
            self.system, walkers_key, len(self.example[0])
        )
        params = self.model.init(params_key, walkers)
        carry = Carry(params, init(params), walkers, key)
        return self.advance(carry, SETTLING_MOVES)[0]

    def step(self, update: Update, carry: Carry) -> tuple[Carry, runs.Trace]:
        carry, energies = self.advance(carry, MOVES)
        deviations = energies - energies.mean()
        # A walker near a node of ψ has a huge energy, which would swamp the gradient.
        limit = 5 * jnp.abs(deviations).mean()
        clipped = deviations.clip(-limit, limit)
        params, state = update(*carry[:3], clipped - clipped.mean())
        error = energies.mean() - self.system.energy
        trace = runs.Trace({"energy_error": error, "variance": energies.var()})
        return carry._replace(params=params, state=state), trace

    def update(
        self, tx: Any, params: Any, state: Any, walkers: Array, centred: Array
    ) -> Any:
        def surrogate(params: Any) -> Array:
            """Half the energy's gradient is E[(E_L - E) ∇log|ψ|]."""
            return jnp.mean(centred * self.log_psi(params, walkers))

        # K-FAC: it measures the curvature on this batch.
        grads, batch = jax.grad(surrogate)(params), (walkers, centred)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    @jax.jit(static_argnames=("self", "rounds"))
    def measure(self, carry: Carry, rounds: int) -> tuple[Array, Array]:
        """Returns the energy of the finished wavefunction, and its standard error.

        Walkers are independent, so the spread of their own means gives the error,
        however correlated each one's samples are.
        """
        carry = self.advance(carry._replace(state=()), SETTLING_MOVES)[0]
        energies = jax.lax.scan(
            lambda x, _: self.advance(x, MOVES), carry, None, rounds
        )
        means = energies[1].mean(0)
        return means.mean(), means.std(ddof=1) / len(means) ** 0.5


def train(run: runs.Run) -> None:
    config, problem = run.config, Problem(run.config, run.split)
    rate = baselines.warmup_cosine(config.learning_rate[run.optimizer], run.length)
    if run.optimizer == "kfac":
        # K-FAC: its `loss_fn` gives only the curvature.
        tx = kfac_lite.kfac(rate, problem.fisher, problem.example)
    elif run.optimizer == "gauss_newton":
        # With a rate and momentum, this is SPRING.
        tx = kfac_lite.gauss_newton(
            problem.covariance,
            problem.example,
            learning_rate=rate,
            momentum=0.8,
            norm_constraint=1e-3,
        )
    else:
        tx = baselines.adam(rate)
    update = functools.partial(problem.update, tx)

    carry = run.start(lambda: problem.start(tx.init, config.seed))
    step = run.compile(functools.partial(problem.step, update), carry)
    for _ in run.steps():
        carry, trace = step(carry)
        run.add(trace)
        if run.is_due:
            run.log(carry, {})

    energy, deviation = map(float, problem.measure(carry, config.measurements))
    exact = problem.system.energy
    verdict = "within" if abs(energy - exact) < CHEMICAL_ACCURACY else "not within"
    devices.say(
        f"{run.optimizer}: {config.system} has {energy:.5f} ± {deviation:.5f} hartree, "
        f"and the exact energy is {exact}: {verdict} chemical accuracy."
    )


def get_config() -> Any:
    return cli.config(
        system="He",
        width=32,
        layers=2,
        determinants=4,
        batch_size=256,
        measurements=200,
        learning_rate={"kfac": 1e-2, "gauss_newton": 0.1, "adam": 5e-3},
    )


def define_flags() -> None:
    cli.define_flags(get_config(), 1000, ("kfac", "gauss_newton", "adam"))


def main() -> dict[str, runs.Run]:
    cli.start(system=molecules.SYSTEMS)
    plotted = "energy_error", "variance"
    # A GPU's usual matrix products have too few digits for a Laplacian.
    with jax.default_matmul_precision("highest"):
        return runs.compare("vmc", train, None, plotted, resumable=False)


if __name__ == "__main__":
    cli.run(define_flags, main)
