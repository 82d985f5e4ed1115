"""The baselines against their update rules, written out in NumPy."""

import jax
import numpy as np
import optax
import pytest

from kfac_lite import baselines

GRADS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
MASK = {"decayed": True, "spared": False}


def train(tx):
    params = dict.fromkeys(MASK, np.ones(3, np.float32))
    state, update = tx.init(params), jax.jit(tx.update)
    for grad in GRADS:
        updates, state = update(dict.fromkeys(MASK, grad), state, params, batch=grad)
        params = optax.apply_updates(params, updates)
    return params


def adam_directions():
    m = v = 0
    for t, g in enumerate(GRADS, start=1):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
        yield m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8)


def nesterov_directions():
    m = 0
    for g in GRADS:
        m = 0.9 * m + g
        yield g + 0.9 * m


@pytest.mark.parametrize("inject", [False, True])
@pytest.mark.parametrize(
    ("factory", "directions"),
    [(baselines.adam, adam_directions), (baselines.sgd, nesterov_directions)],
)
def test_update_rule_with_decoupled_decay(factory, directions, inject):
    factory = optax.inject_hyperparams(factory) if inject else factory
    got = train(factory(lambda t: 0.1 / (t + 1), weight_decay=0.3, mask=MASK))

    for name, decays in MASK.items():
        expected = np.ones(3)
        for t, direction in enumerate(directions()):
            expected -= 0.1 / (t + 1) * (direction + 0.3 * decays * expected)
        np.testing.assert_allclose(got[name], expected, rtol=1e-5)


@pytest.mark.parametrize(("warmup_steps", "warmup"), [(None, 5), (0, 0), (30, 30)])
def test_warmup_cosine(warmup_steps, warmup):
    schedule = baselines.warmup_cosine(2.0, 100, warmup_steps=warmup_steps, floor=0.1)
    rising = np.linspace(0, 2, warmup + 2)[1:-1]
    falling = 0.2 + 1.8 * np.cos(np.linspace(0, np.pi / 2, 101 - warmup)) ** 2
    expected = [*rising, *falling, *[0.2] * 9]
    np.testing.assert_allclose(jax.jit(schedule)(np.arange(110)), expected, rtol=1e-5)


def test_a_run_of_one_step_uses_the_peak():
    assert baselines.warmup_cosine(0.5, 1)(0) == 0.5


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: baselines.adam(-1.0), "learning_rate"),
        (lambda: baselines.adam(1.0, b2=1.0), "b2"),
        (lambda: baselines.sgd(1.0, momentum=1.5), "momentum"),
        (lambda: baselines.sgd(1.0, weight_decay=-1), "weight_decay"),
        (lambda: baselines.warmup_cosine(1.0, 0), "steps"),
        (lambda: baselines.warmup_cosine(1.0, 5, warmup_steps=5), "warmup_steps"),
        (lambda: baselines.warmup_cosine(1.0, 5, floor=2.0), "floor"),
    ],
)
def test_bad_options_are_named(call, name):
    with pytest.raises(ValueError, match=f"^`{name}`"):
        call()
