"""Trains PPO (Schulman et al., 2017) on gymnax's control tasks, with Adam and with us.

    pip install gymnax
    python -m benchmarks.ppo --output=runs/benchmarks

The actor and the critic share no weight. `kfac` is the one line: an unmarked loss, and
one minibatch of the first policy as its example. Each optimizer runs at several rates,
and a score is the mean return of the episodes that end in the last tenth of training.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from absl import flags
from jax import Array

import kfac_lite
from benchmarks import _cli, _records, report
from benchmarks._cli import FLAGS
from benchmarks._optimizers import RATE_MULTIPLE
from examples import cli
from examples.errors import UserError

ENVIRONMENTS, HORIZON, EPOCHS, MINIBATCHES = 8, 128, 4, 4
ADAMS_RATES = (2.5e-4, 5e-4, 1e-3, 2e-3)
# Each maps a schedule, the loss and an example batch to an optimizer.
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": lambda rate, *_: optax.adam(rate, eps=1e-5),
    "kfac": lambda rate, *loss: kfac_lite.kfac(
        lambda t: RATE_MULTIPLE * rate(t), *loss
    ),
}


class ActorAndCritic(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        def mlp(outputs: int, last_gain: float) -> Array:
            y, orthogonal = x, nn.initializers.orthogonal
            for _ in range(2):
                y = nn.tanh(nn.Dense(64, kernel_init=orthogonal(2**0.5))(y))
            return nn.Dense(outputs, kernel_init=orthogonal(last_gain))(y)

        return nn.log_softmax(mlp(self.actions, 0.01)), mlp(1, 1.0)[:, 0]


class Agent:
    """PPO on one of gymnax's tasks."""

    def __init__(self, task: str) -> None:
        import gymnax

        self.env, self.settings = gymnax.make(task)
        self.model = ActorAndCritic(self.env.num_actions)

    def loss(self, params: Any, batch: Any) -> Array:
        x, actions, old, advantages, returns = batch
        logs, values = self.model.apply(params, x)
        ratio = jnp.exp(jnp.take_along_axis(logs, actions[:, None], 1)[:, 0] - old)
        advantages = jax.nn.standardize(advantages)
        gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        entropy = -(jnp.exp(logs) * logs).sum(1)
        return jnp.mean(0.25 * (values - returns) ** 2 - gain - 0.01 * entropy)

    def play(self, params: Any, world: Any, key: Array) -> tuple[Any, Any, Array]:
        """Returns the world, a batch, and the sum and count of the returns."""

        def act(world: Any, key: Array) -> Any:
            x, state, total = world
            logs, value = self.model.apply(params, x)
            keys = jax.random.split(key, ENVIRONMENTS + 1)
            action = jax.random.categorical(keys[0], logs)
            after, state, reward, *ends, _ = jax.vmap(self.env.step, (0, 0, 0, None))(
                keys[1:], state, action, self.settings
            )
            done, total = jnp.any(jnp.array(ends), 0), total + reward
            old = logs[jnp.arange(ENVIRONMENTS), action]
            record = x, action, old, value, reward, done, total * done
            return (after, state, total * ~done), record

        def look_back(later: Any, now: Any) -> Any:
            value, reward, done = now
            advantage = reward - value + 0.99 * ~done * (later[1] + 0.95 * later[0])
            return (advantage, value), advantage

        world, records = jax.lax.scan(act, world, jax.random.split(key, HORIZON))
        x, actions, old, values, rewards, done, totals = records
        last: Any = self.model.apply(params, world[0])[1]
        _, advantages = jax.lax.scan(
            look_back, (0 * last, last), (values, rewards, done), reverse=True
        )
        batch = x, actions, old, advantages, advantages + values
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        return world, rows, jnp.stack([totals.sum(), done.sum()])

    def train(self, make: Any, rounds: int, rate: Array, seed: Array) -> Array:
        """Returns the mean return at the end of training."""
        keys = jax.random.split(jax.random.key(seed), 4)
        x, state = jax.vmap(self.env.reset, (0, None))(
            jax.random.split(keys[0], ENVIRONMENTS), self.settings
        )
        params, world = self.model.init(keys[1], x), (x, state, jnp.zeros(ENVIRONMENTS))
        first = self.play(params, world, keys[2])[1]
        example = jax.tree.map(lambda x: x[:: MINIBATCHES + 1], first)
        schedule = optax.linear_schedule(rate, 0, rounds * EPOCHS * MINIBATCHES)
        tx = make(schedule, self.loss, example)
        tx = optax.chain(optax.clip_by_global_norm(0.5), tx)

        def one_round(carry: Any, key: Array) -> Any:
            def learn(carry: Any, rows: Array) -> Any:
                params, state = carry
                minibatch = jax.tree.map(lambda x: x[rows], batch)
                grads = jax.grad(self.loss)(params, minibatch)
                updates, state = tx.update(grads, state, params)
                return (optax.apply_updates(params, updates), state), None

            (learner, world), (play_key, order_key) = carry, jax.random.split(key)
            world, batch, returns = self.play(learner[0], world, play_key)
            order = jnp.tile(jnp.arange(ENVIRONMENTS * HORIZON), (EPOCHS, 1))
            order = jax.random.permutation(order_key, order, 1, independent=True)
            order = order.reshape(EPOCHS * MINIBATCHES, -1)
            return (jax.lax.scan(learn, learner, order)[0], world), returns

        start = (params, tx.init(params)), world
        returns = jax.lax.scan(one_round, start, jax.random.split(keys[3], rounds))[1]
        total, episodes = returns[-max(rounds // 10, 1) :].sum(0)
        return total / episodes


def define_flags() -> None:
    _cli.define_flags("size", "output", seeds=8)
    flags.DEFINE_list("tasks", "Acrobot-v1,CartPole-v1", "Any of gymnax's.")
    flags.DEFINE_integer("rounds", 150, "Of 1,024 actions each.", lower_bound=1)


def main() -> None:
    if importlib.util.find_spec("gymnax") is None:
        raise UserError("This benchmark needs gymnax. Run `pip install gymnax`.")
    path, rows = _cli.output("ppo"), []
    for task in FLAGS.tasks:
        train = jax.jit(Agent(task).train, static_argnums=(0, 1))
        for name, make in OPTIMIZERS.items():
            row: dict[str, Any] = {"task": task, "optimizer": name}
            for rate in ADAMS_RATES:
                runs = [train(make, FLAGS.rounds, rate, x) for x in range(FLAGS.seeds)]
                row[f"{rate:g}"] = _records.number(float(jnp.stack(runs).mean()))
            rows.append(row)
    about = (
        f"The mean return over {FLAGS.seeds} seeds, by Adam's rate. Higher is better. "
        f"`kfac` takes {RATE_MULTIPLE} times that rate."
    )
    _records.write(path, _cli.record("ppo", about=about, rows=rows))
    report.draw(path.parent)


if __name__ == "__main__":
    cli.run(define_flags, main)
