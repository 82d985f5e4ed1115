"""The default step ends where the loss is least. Only noisy gradients can show that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from toys import normal

import kfac_lite

STEPS = 2000


def train(tx, loss_fn, params, draw, steps=STEPS, state=None, sign=1):
    def step(carry, key):
        params, state = carry
        batch = draw(key)
        grads = optax.tree.scale(sign, jax.grad(loss_fn)(params, batch))
        updates, state = tx.update(grads, state, params, batch=batch)
        return (optax.apply_updates(params, updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), steps))[0]


class Filter:
    """Noisy least squares in a hidden layer, whose solution is far from its start."""

    def __init__(self, level, start):
        self.truth, self.after = 2 * normal(8, 8), np.linalg.qr(normal(8, 8, seed=1))[0]
        self.start, self.level = start * normal(8, 8, seed=2), level
        self.rate = optax.linear_schedule(0.1, 0, STEPS)
        example = self.draw(jax.random.key(1))
        self.arguments = toys.model_arguments(level, self.loss_fn, example)

    def draw(self, key):
        x, noise = jax.random.normal(key, (2, 32, 8))
        return x, x @ self.truth @ self.after + 3 * noise

    def loss_fn(self, w, batch):
        predictions = batch[0] @ w @ self.after
        return toys.losses_at(self.level).l2_loss(predictions, batch[1]).mean()

    def check(self, w):
        # The loss is 9 for each output at its minimum, and this is what w adds.
        assert np.sum((w - self.truth) ** 2) / 8 < 0.01 * 9
        assert np.linalg.norm(w) == pytest.approx(np.linalg.norm(self.truth), rel=0.01)


@pytest.mark.parametrize(("level", "start"), [(1, 0.3), (2, 0), (3, 1e-3), (3, 6)])
def test_a_weight_grows_or_shrinks_as_far_as_the_loss_asks(level, start):
    job = Filter(level, start)
    tx = kfac_lite.kfac(job.rate, **job.arguments)
    job.check(train(tx, job.loss_fn, job.start, job.draw)[0])


def test_ascent_and_a_separate_rate_train_alike():
    job = Filter(3, 0.3)
    plain = kfac_lite.kfac(job.rate, **job.arguments)
    ascent = optax.chain(
        kfac_lite.scale_by_kfac(**job.arguments),
        optax.scale_by_learning_rate(job.rate),
        optax.scale(-1),
    )
    want, _ = train(plain, job.loss_fn, job.start, job.draw, 300)
    got, _ = train(ascent, job.loss_fn, job.start, job.draw, 300, sign=-1)
    toys.assert_close(got, want, 1e-3)


def test_good_weights_that_are_loaded_later_stay():
    job = Filter(3, 0.3)
    tx = kfac_lite.kfac(job.rate, **job.arguments)
    _, state = train(tx, job.loss_fn, job.start, job.draw, 3)
    job.check(train(tx, job.loss_fn, job.truth, job.draw, state=state)[0])


@pytest.mark.parametrize("level", [2, 3])
def test_rows_and_columns_that_never_had_a_gradient_do_not_move(level):
    """The last word, the last feature and the last unit are never used."""
    shapes = {"table": (9, 6), "first": (7, 6), "second": (6, 8), "head": (8, 3)}
    start = {
        k: normal(*shape, seed=i) / 4 for i, (k, shape) in enumerate(shapes.items())
    }

    def draw(key):
        x = jax.random.normal(key, (16, 11))
        return jnp.argmax(x[:, :8], 1), x[:, :7].at[:, -1].set(0), 5 * x[:, 8:]

    def loss_fn(p, batch):
        x = jax.nn.standardize(p["table"][batch[0]] + batch[1] @ p["first"])
        x = jnp.tanh(x @ p["second"]) * (jnp.arange(8) < 7)
        return toys.losses_at(level).l2_loss(x @ p["head"], batch[2]).mean()

    arguments = toys.model_arguments(level, loss_fn, draw(jax.random.key(1)))
    end, _ = train(kfac_lite.kfac(0.03, **arguments), loss_fn, start, draw, 500)
    unused = dict.fromkeys(start, -1) | {"second": np.s_[:, -1]}
    for name, place in unused.items():
        toys.assert_same(end[name][place], start[name][place])
        assert np.mean(end[name] != start[name]) > 0.8
