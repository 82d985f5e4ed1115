"""Jobs that trip up a step of fixed size. The one line must do them as well as Adam."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from toys import normal

import kfac_lite
from benchmarks import ppo


def mlp(*widths, activation=nn.tanh):
    hidden = [x for width in widths[:-1] for x in (nn.Dense(width), activation)]
    return nn.Sequential([*hidden, nn.Dense(widths[-1])])


def train(name, loss_fn, params, draw, steps, rate, example=None, falling=True):
    """`draw(key, step)` makes a batch, and `rate` is Adam's."""
    rate *= 4 if name == "kfac" else 1
    rate = optax.linear_schedule(rate, 0, steps) if falling else rate
    example = draw(jax.random.key(1), 0) if example is None else example
    tx = kfac_lite.kfac(rate, loss_fn, example) if name == "kfac" else optax.adam(rate)

    def step(carry, i):
        params, state = carry
        grads = jax.grad(loss_fn)(params, draw(jax.random.key(2 + i), i))
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))[0][0]


def both(score, *arguments, **options):
    """Returns our score and Adam's."""
    return [float(score(train(x, *arguments, **options))) for x in ("kfac", "adam")]


def curve(x):
    return jnp.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3] + 0.7 * x[:, 3:4]


def regression(model, target, rows=64):
    def draw(key, step, rows=rows):
        x = jax.random.normal(key, (rows, 4))
        return x, target(x, step)

    def loss_fn(params, batch):
        return jnp.mean((model.apply(params, batch[0]) - batch[1]) ** 2)

    def score(params):
        return loss_fn(params, draw(jax.random.key(0), 10**6, 4096))

    return score, loss_fn, model.init(jax.random.key(0), jnp.ones((1, 4))), draw


def test_a_target_that_is_far_from_zero():
    job = regression(mlp(64, 64, 1), lambda x, _: 144 + 35 * curve(x))
    ours, adam = both(*job, 2000, 3e-3, falling=False)
    assert ours < min(adam, 50**2 / 10)


def test_a_long_run_at_a_constant_rate_and_a_change_of_task():
    def target(x, step):
        return curve(jnp.where(step < 90_000, x, x[:, ::-1]))

    job = regression(mlp(8, 8, 1), target, rows=16)
    ours, adam = both(*job, 100_000, 1e-3, falling=False)
    assert ours < min(adam, 0.2)


def test_a_new_head_on_a_trained_body():
    model, classes = mlp(32, 32, 32, 10, activation=nn.gelu), normal(8, 10)

    def draw(key, _, rows=32):
        x = jax.random.normal(key, (rows, 8))
        return x, jnp.argmax(x @ classes, 1)

    def loss_fn(params, batch):
        entropy = optax.softmax_cross_entropy_with_integer_labels
        return entropy(model.apply(params, batch[0]), batch[1]).mean()

    start = model.init(jax.random.key(0), jnp.ones((1, 8)))
    start = train("adam", loss_fn, start, draw, 500, 3e-3)
    head = start["params"]["layers_6"]
    head["kernel"], head["bias"] = normal(32, 10) / 50, jnp.zeros(10)
    held_out = draw(jax.random.key(0), 0, 4096)
    ends = [train(x, loss_fn, start, draw, 100, 3e-4) for x in ("kfac", "adam")]
    moved = [np.std(x["params"]["layers_6"]["kernel"] - head["kernel"]) for x in ends]
    assert moved[0] > moved[1]
    assert loss_fn(ends[0], held_out) < loss_fn(ends[1], held_out)


@pytest.mark.parametrize("weight", [1e-3, 1e3])
def test_a_model_trains_as_it_would_alone_beside_one_that_shares_nothing(weight):
    _, actor_loss, actor, draw = regression(mlp(32, 32, 32, 1), lambda x, _: curve(x))
    score, critic_loss, critic, _ = regression(mlp(8, 8, 1), lambda x, _: curve(x))

    def loss_fn(p, batch):
        return weight * actor_loss(p[0], batch) + critic_loss(p[1], batch)

    # Rounding would part two long runs, so the weights are compared after a short one.
    together = train("kfac", loss_fn, (actor, critic), draw, 30, 3e-3)
    toys.assert_close(
        together[1], train("kfac", critic_loss, critic, draw, 30, 3e-3), 0.01
    )
    ours, adam = both(lambda p: score(p[1]), loss_fn, (actor, critic), draw, 1000, 3e-3)
    assert ours < adam


def test_rare_events_count_in_full():
    model, truth = nn.Dense(1), 0.3 * normal(10)
    x = normal(20_000, 10)

    def draw(stream, key, _):
        inputs, coins = jax.random.split(jax.random.fold_in(key, stream))
        x = jax.random.normal(inputs, (32, 10))
        return x, jax.random.bernoulli(coins, nn.sigmoid(x @ truth - 5))

    def loss_fn(params, batch):
        logits = model.apply(params, batch[0])[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    def predicted(name, stream):
        start, own = model.init(jax.random.key(0), x), functools.partial(draw, stream)
        params = train(name, loss_fn, start, own, 10_000, 1e-2)
        return nn.sigmoid(model.apply(params, x)).mean()

    # One stream of data has so few events that chance moves its rate by 3%.
    ours, adam = (
        float(jax.vmap(functools.partial(predicted, name))(jnp.arange(8)).mean())
        for name in ("kfac", "adam")
    )
    assert ours == pytest.approx(adam, rel=0.05) and adam < 0.02


@pytest.mark.parametrize("flaw", [np.nan, 1.0])
def test_a_kernel_that_is_divided_by_a_statistic_of_a_flawed_example(flaw):
    def draw(key, _, rows=64):
        x = jax.random.normal(key, (rows, 4))
        return x, curve(x)

    def loss_fn(p, batch):
        x, y = batch
        hidden = jnp.tanh(x @ (p["w"] / (x.std(0)[:, None] + 1e-6)) + p["b"])
        return jnp.mean((hidden @ p["v"] - y) ** 2)

    start = {"w": normal(4, 32) / 2, "b": normal(32) / 2, "v": normal(32, 1) / 6}
    x, y = draw(jax.random.key(1), 0)
    x = x.at[np.s_[0, 1] if np.isnan(flaw) else np.s_[:, 1]].set(flaw)
    held_out = draw(jax.random.key(0), 0, 4096)
    ours, adam = both(
        lambda p: loss_fn(p, held_out), loss_fn, start, draw, 2000, 1e-2, (x, y)
    )
    assert ours < 1.1 * adam < 0.2


def test_entries_that_are_pruned_in_mid_run_come_to_rest():
    _, loss_fn, start, draw = regression(mlp(32, 32, 1), lambda x, _: curve(x))
    pruned = jax.tree.map(lambda x: normal(*x.shape) > 0, start)

    def moved(tx):
        def step(carry, i):
            params, state = carry
            grads = jax.grad(loss_fn)(params, draw(jax.random.key(i), i))
            grads = jax.tree.map(lambda g, x: g * ~(x & (i >= 300)), grads, pruned)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), updates

        updates = jax.lax.scan(step, (start, tx.init(start)), jnp.arange(1000))[1]
        total = jax.tree.map(lambda u, x: u[300:].sum(0) * x, updates, pruned)
        return np.abs(toys.flat(total)).max()

    ours = kfac_lite.kfac(4e-3, loss_fn, draw(jax.random.key(0), 0))
    assert moved(ours) < 2 * moved(optax.adam(1e-3))


def test_gymnax_acrobot_is_learned_by_ppo():
    pytest.importorskip("gymnax")
    train = jax.jit(ppo.Agent("Acrobot-v1").train, static_argnums=(0, 1))
    ours, adam = (
        np.mean([train(ppo.OPTIMIZERS[name], 150, 1e-3, seed) for seed in range(2)])
        for name in ("kfac", "adam")
    )
    assert ours > adam - 15 > -150
