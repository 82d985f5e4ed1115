"""A small model, and ways to train it, that many tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import kfac_lite

# 1 has no loss, 2 an unmarked one and 3 a marked one.
levels = pytest.mark.parametrize("level", [1, 2, 3])
# The level and the options of each optimizer whose state is in `state_format_1`.
STORED_KINDS = {
    "swap": (1, {}),
    "unmarked": (2, {}),
    "marked": (3, {}),
    "ekfac": (3, {"inverse": "ekfac"}),
    "natural": (3, {"step_rule": "natural"}),
    "adaptive": (3, None),
}


def normal(*shape, seed=0, dtype=None):
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    # Unlike `jnp.asarray`, this compiles nothing for each new shape.
    return jax.device_put(values.astype(jnp.dtype(dtype or float)))


def make_params(dtype=jnp.float32, inputs=6, hidden=8, classes=4):
    return {
        "hidden": {
            "kernel": normal(inputs, hidden, dtype=dtype) / 2,
            "bias": normal(hidden, dtype=dtype) / 4,
        },
        "scale": jnp.ones(hidden, dtype),
        "head": normal(hidden, classes, dtype=dtype) / 2,
    }


def make_batch(size=16, seed=0, dtype=jnp.float32):
    x = normal(size, 6, seed=seed, dtype=dtype)
    return {"x": x, "y": jnp.argmax(x[:, :4], 1).astype(jnp.int32)}


def logits(params, x):
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return (hidden * params["scale"]) @ params["head"]


def losses_at(level):
    return kfac_lite.losses if level == 3 else optax.losses


def loss_at(level):
    def loss_fn(params, batch):
        entropy = losses_at(level).softmax_cross_entropy_with_integer_labels
        return entropy(logits(params, batch["x"]), batch["y"]).mean()

    return loss_fn


loss = loss_at(2)


def model_arguments(level, loss_fn=None, batch=None):
    if level == 1:
        return {}
    batch = make_batch() if batch is None else batch
    return {"loss_fn": loss_fn or loss_at(level), "example_batch": batch}


def optimizer(level, learning_rate=3e-2, **options):
    return kfac_lite.kfac(learning_rate, **model_arguments(level), **options)


def variant(level, options, loss_at=loss_at, batch=None):
    """Returns `kfac` with these options, or `adaptive_kfac` if they are None."""
    arguments = model_arguments(level, loss_at(level), batch)
    if options is None:
        return kfac_lite.adaptive_kfac(**arguments)
    return kfac_lite.kfac(3e-2, **arguments, **options)


def make_step(tx, loss_fn=loss, full=False):
    def step(params, state, batch):
        extra = {"full_params": params} if full else {}
        grads = jax.grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch, **extra)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, steps=10, params=None, batch=None, loss_fn=loss, state=None, full=False):
    params = make_params() if params is None else params
    batch = make_batch() if batch is None else batch
    state = tx.init(params) if state is None else state
    step = jax.jit(make_step(tx, loss_fn, full))
    for _ in range(steps):
        params, state = step(params, state, batch)
    return params, state


@functools.cache
def _plain(level):
    tx = optimizer(level)
    return jax.jit(make_step(tx)), tx.init(make_params())


def trained(level, steps):
    """Returns what `train(optimizer(level), steps)` does, from one shared program."""
    (step, state), params = _plain(level), make_params()
    for _ in range(steps):
        params, state = step(params, state, make_batch())
    return params, state


def flat(tree):
    leaves = [np.asarray(x).ravel() for x in jax.tree.leaves(tree)]
    wide = complex if any(map(np.iscomplexobj, leaves)) else float
    return np.concatenate([x.astype(wide) for x in leaves])


def is_finite(tree):
    return np.isfinite(flat(tree)).all()


def assert_close(got, want, tolerance=1e-4):
    """Compares to a share of the largest entry."""
    got, want = flat(got), flat(want)
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def assert_same(got, want):
    np.testing.assert_array_equal(flat(got), flat(want))


def assert_learned(params):
    assert loss(params, make_batch()) < 0.9 * loss(make_params(), make_batch())


def dense_hessian(function, params):
    @jax.jit
    def hessian(params):
        vector, unravel = ravel_pytree(params)
        return jax.hessian(lambda v: function(unravel(v)))(vector)

    return np.asarray(hessian(params))


def dense_ggn(predict, likelihood, params):
    """Returns JᵀHJ for the loss `likelihood(predict(params))`."""

    @jax.jit
    def linearised(params):
        vector, unravel = ravel_pytree(params)
        jacobian = jax.jacobian(lambda v: ravel_pytree(predict(unravel(v)))[0])
        return predict(params), jacobian(vector)

    predictions, j = jax.device_get(linearised(params))
    return j.T @ dense_hessian(likelihood, predictions) @ j
