"""`Curvature` and the exact products, against dense algebra in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import toys
from jax.flatten_util import ravel_pytree
from toys import assert_close, dense_ggn, dense_hessian, flat, normal

import kfac_lite
from kfac_lite import estimate_curvature, losses

pytestmark = pytest.mark.usefixtures("float64")
LOSS = toys.loss_at(3)


@functools.cache
def problem(seed):
    params = toys.make_params(jnp.float64, hidden=2 + seed)
    batch = toys.make_batch(10, seed, jnp.float64)
    curvature = estimate_curvature(LOSS, params, batch, "exact")
    v = jax.tree.map(lambda x: normal(*x.shape, seed=seed + 7), params)
    return params, batch, curvature, np.asarray(curvature.to_dense()), v


@pytest.mark.parametrize("seed", range(2))
def test_each_method_agrees_with_the_dense_matrix(seed):
    _, _, curvature, dense, v = problem(seed)
    damping = 10.0 ** (-1 - seed)
    damped = dense + damping * np.eye(len(dense))
    assert_close(curvature.multiply(v), dense @ flat(v), 1e-10)
    assert_close(curvature.solve(v, damping), np.linalg.solve(damped, flat(v)), 1e-9)
    root = scipy.linalg.fractional_matrix_power(damped, -0.3).real
    assert_close(curvature.power(v, -0.3, damping), root @ flat(v), 1e-8)
    assert_close(curvature.eigenvalues(), np.linalg.eigvalsh(dense), 1e-10)
    assert_close(curvature.trace(), np.trace(dense), 1e-10)
    assert_close(curvature.logdet(damping), np.linalg.slogdet(damped)[1], 1e-10)


def test_without_damping_a_softmax_head_gets_the_pseudo_inverse():
    _, _, curvature, dense, v = problem(0)
    assert_close(curvature.solve(v, 0.0), np.linalg.pinv(dense, 1e-12) @ flat(v), 1e-6)
    assert curvature.logdet(0.0) == -np.inf


def test_samples_have_the_damped_inverse_as_their_covariance():
    _, _, curvature, dense, _ = problem(0)
    draw = jax.vmap(lambda key: ravel_pytree(curvature.sample(key, 0.05))[0])
    samples = jax.jit(draw)(jax.random.split(jax.random.key(0), 20_000))
    want = np.linalg.inv(dense + 0.05 * np.eye(len(dense)))
    assert_close(np.cov(samples.T), want, 0.05)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda z: losses.softmax_cross_entropy_with_integer_labels(z, np.arange(3)),
        lambda z: losses.sigmoid_binary_cross_entropy(z, jnp.ones_like(z)),
        losses.squared_error,
    ],
    ids=["categorical", "bernoulli", "gaussian"],
)
def test_the_sampled_fisher_converges_and_per_class_is_exact(likelihood):
    params, x = [normal(2, 3), normal(3, 4)], normal(3, 2)

    def loss_fn(params, x):
        return likelihood(jnp.tanh(x @ params[0]) @ params[1]).mean()

    def dense(estimator, key=None):
        return estimate_curvature(loss_fn, params, x, estimator, key).to_dense()

    want = dense("exact")
    assert_close(dense("per_class"), want, 1e-10)
    keys = jax.random.split(jax.random.key(0), 8000)
    draws = jax.jit(jax.vmap(functools.partial(dense, "sampled")))(keys)
    errors = [np.abs(draws[:n].mean(0) - want).max() for n in (20, 8000)]
    assert errors[1] < min(errors[0] / 4, 0.04 * np.abs(want).max())


def test_per_class_is_unbiased_where_predictions_interact():
    def loss_fn(w, x):
        return losses.l2_loss(jnp.cumsum(x @ w, 0)).sum()

    def dense(estimator, key=None):
        w, x = normal(2, 2), normal(3, 2)
        return estimate_curvature(loss_fn, w, x, estimator, key).to_dense()

    keys = jax.random.split(jax.random.key(0), 4000)
    draws = jax.jit(jax.vmap(functools.partial(dense, "per_class")))(keys)
    assert_close(draws.mean(0), dense("exact"), 0.03)


def test_the_empirical_fisher_sums_the_real_cotangents():
    w, x, y = normal(3, 2), normal(6, 3), normal(6, 2)
    curvature = estimate_curvature(lambda w, x: jnp.mean((x @ w - y) ** 2), w, x)
    g = 2 * (x @ w - y) / y.size
    assert_close(curvature.to_dense(), np.kron(x.T @ x / 6, g.T @ g), 1e-10)


@pytest.mark.parametrize("reduce", [jnp.mean, jnp.sum])
@pytest.mark.parametrize("rows", [(48,), (8, 6)])
def test_one_undamped_solve_is_least_squares(reduce, rows):
    x, y = normal(*rows, 5, dtype=jnp.float32), normal(*rows, 4, dtype=jnp.float32)
    w = normal(5, 4, dtype=jnp.float32)

    def loss_fn(w, batch):
        return reduce(losses.squared_error(batch[0] @ w, batch[1]))

    curvature = estimate_curvature(loss_fn, w, (x, y), "exact")
    want = np.linalg.lstsq(x.reshape(48, 5), y.reshape(48, 4))[0]
    assert_close(w - curvature.solve(jax.grad(loss_fn)(w, (x, y)), 0.0), want)
    sampled = estimate_curvature(loss_fn, w, (x, y), "sampled")
    assert 0.7 < sampled.trace() / curvature.trace() < 1.3


def test_averaging_unequal_batches_gives_the_whole():
    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    w, x = normal(3, 2), normal(9, 3)
    parts = [estimate_curvature(loss_fn, w, part, "exact") for part in (x[:2], x[2:])]
    want = dense_hessian(lambda w: loss_fn(w, x), w)
    assert_close(parts[0].average(parts[1]).to_dense(), want, 1e-10)


def test_exact_products():
    params, batch, _, _, v = problem(1)
    hessian = dense_hessian(lambda p: toys.loss(p, batch), params)
    got = kfac_lite.hessian_vector_product(toys.loss, params, batch, v)
    assert_close(got, hessian @ flat(v), 1e-10)

    def entropy(z):
        return -jax.nn.log_softmax(z)[np.arange(10), batch["y"]].mean()

    ggn = dense_ggn(lambda p: toys.logits(p, batch["x"]), entropy, params)
    got = kfac_lite.ggn_vector_product(LOSS, params, batch, v)
    assert_close(got, ggn @ flat(v), 1e-10)


def test_limits_are_refused():
    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    w = jnp.ones((100, 100))
    with pytest.raises(ValueError, match="limited to 8,192 parameters"):
        estimate_curvature(loss_fn, w, w[:2]).to_dense()
    with pytest.raises(ValueError, match="10,000 logits"):
        estimate_curvature(loss_fn, w, w, "exact")
    with pytest.raises(ValueError, match="at least 0"):
        problem(0)[2].logdet(-1.0)
