import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from jax.flatten_util import ravel_pytree
from toys import assert_close, dense_hessian, normal

import kfac_lite
from kfac_lite import losses

Z = np.asarray(normal(4, 3))
SOFT = np.asarray(jax.nn.softmax(normal(4, 3, seed=1)))
CALLS = [
    ("softmax_cross_entropy", (SOFT,), {}),
    ("softmax_cross_entropy", (2 * SOFT,), {"axis": 0}),
    ("softmax_cross_entropy", (SOFT,), {"where": SOFT > 0.15}),
    ("softmax_cross_entropy_with_integer_labels", (np.array([0, 2, 1, 1]),), {}),
    ("softmax_cross_entropy_with_integer_labels", (np.array([0, 3, 1]),), {"axis": 0}),
    ("sigmoid_binary_cross_entropy", (SOFT,), {}),
    ("l2_loss", (SOFT,), {}),
    ("l2_loss", (), {}),
    ("squared_error", (SOFT,), {}),
    ("huber_loss", (SOFT,), {"delta": 0.7}),
    ("log_cosh", (SOFT,), {}),
    ("safe_softmax_cross_entropy", (SOFT,), {}),
    ("sigmoid_focal_loss", (SOFT,), {"alpha": 0.3, "gamma": 0.5}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_a_twin_has_optax_values_gradients_and_curvature(name, args, kwargs):
    ours, theirs = getattr(losses, name), getattr(optax.losses, name)
    assert [*inspect.signature(ours).parameters] == [
        *inspect.signature(theirs).parameters
    ]

    def total(function):
        return lambda z, batch=None: function(z, *args, **kwargs).mean()

    z, v = jnp.asarray(Z), normal(4, 3, seed=2)
    np.testing.assert_allclose(
        ours(z, *args, **kwargs), theirs(z, *args, **kwargs), 1e-6
    )
    assert_close(*(jax.jit(jax.grad(total(f)))(z) for f in (ours, theirs)), 1e-6)
    want = dense_hessian(total(theirs), z) @ v.ravel()
    assert_close(kfac_lite.ggn_vector_product(total(ours), z, (), v), want)


def gaussian(predictions, y):
    mean, log_variance = predictions
    return ((mean - y) ** 2 * jnp.exp(-log_variance) + log_variance) / 2


def student(z, y):
    return 2 * jnp.log1p((z - y) ** 2 / 3)


# The function, how it takes the two outputs of a layer, and its metric.
CUSTOM = {
    "poisson": (lambda z, y: jnp.exp(z) - y * z, lambda z: z[:, 0], None),
    "student": (student, lambda z: 3 * z[:, 0], None),
    "learned variance": (gaussian, lambda z: (z[:, 0], z[:, 1]), None),
    "shared variance": (gaussian, lambda z: (z[:, 0], z[0, 1]), None),
    "vector": (lambda z, y: y * jax.nn.logsumexp(z, -1), lambda z: z, None),
    "diagonal metric": (
        gaussian,
        lambda z: (z[:, 0], z[:, 1]),
        lambda z, y: (jnp.exp(-z[1]), 0.5),
    ),
    "matrix metric": (
        lambda z, y: z.sum(1),
        lambda z: z,
        lambda z, y: z[:, :, None] * z[:, None],
    ),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", CUSTOM)
def test_a_custom_loss_has_the_positive_part_of_its_hessian(name):
    fn, arrange, metric = CUSTOM[name]
    w, x, y = normal(3, 2) / 2, normal(5, 3), jnp.exp(normal(5))
    weights = np.array([1.0, 0.0, 2.0, 0.5, 1.0])

    def loss_fn(w, x):
        return weights @ losses.custom(fn, arrange(x @ w), y, metric=metric)

    def plain(w):
        return weights @ fn(arrange(x @ w), y)

    def own(w, i):
        """Returns one example's prediction."""
        return jax.tree.map(lambda z: z[i] if z.ndim else z, arrange(x @ w))

    @jax.jit
    def derivatives(i):
        z, unravel = ravel_pytree(own(w, i))
        if name == "diagonal metric":
            hessian = jnp.diag(jnp.array(metric(own(w, i), y[i])))
        elif name == "matrix metric":
            hessian = jnp.outer(z, z)
        else:
            hessian = jax.hessian(lambda z: fn(unravel(z), y[i]))(z)
        jacobian = jax.jacobian(lambda w: ravel_pytree(own(w, i))[0])(w)
        return hessian, jacobian.reshape(-1, 6)

    want = np.zeros((6, 6))
    for i, weight in enumerate(weights):
        hessian, jacobian = jax.device_get(derivatives(i))
        values, vectors = np.linalg.eigh(hessian)
        want += weight * jacobian.T @ (vectors * values.clip(0)) @ vectors.T @ jacobian
    got = jax.jit(jax.value_and_grad(loss_fn))(w, x)
    assert_close(got, jax.jit(jax.value_and_grad(plain))(w), 1e-12)
    got = kfac_lite.ggn_vector_product(loss_fn, w, x, normal(3, 2, seed=1))
    assert_close(got, want @ normal(3, 2, seed=1).ravel(), 1e-9)


@pytest.mark.parametrize("estimator", ["exact", "per_class", "sampled"])
def test_every_estimator_has_a_custom_losss_curvature(estimator):
    w, x = (
        normal(3, 2) / 2,
        jnp.tile(normal(1, 3), (4000 if estimator == "sampled" else 2, 1)),
    )

    def loss_fn(w, x):
        return losses.custom(lambda z: jnp.exp(z).sum(-1) ** 2, x @ w).mean()

    got = kfac_lite.estimate_curvature(loss_fn, w, x, estimator).to_dense()
    want = dense_hessian(lambda w: jnp.exp(x[0] @ w).sum() ** 2, w)
    assert_close(got, want, 0.05 if estimator == "sampled" else 1e-4)


def test_adaptive_fits_a_poisson_regression():
    x, true = normal(200, 3), normal(3) / 2

    def loss_fn(w, x):
        return losses.custom(CUSTOM["poisson"][0], x @ w, jnp.exp(x @ true)).mean()

    tx = kfac_lite.adaptive_kfac(loss_fn, x)
    assert_close(toys.train(tx, 20, jnp.zeros(3), x, loss_fn)[0], true, 1e-3)


@pytest.mark.parametrize(
    ("message", "fn", "metric"),
    [
        ("depend on one another", lambda z, y: -y * jax.nn.log_softmax(z), None),
        ("depend on one another", lambda z, y: ((z - z.mean(0)) ** 2).sum(1), None),
        (r"`fn` returned shape \(\)", lambda z, y: (z**2).mean(), None),
        (r"`fn` returned shape \(3,\)", lambda z, y: (z**2).mean(0), None),
        (r"`metric` returned shape \(4,\)", lambda z, y: z**2, lambda z, y: z[:, 0]),
    ],
)
def test_a_custom_loss_of_the_wrong_form_is_refused(message, fn, metric):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda z, y: losses.custom(fn, z, y, metric=metric))(Z, SOFT)


def test_an_unmarked_head_beside_a_marked_one_has_curvature_and_is_reported():
    params, x = {"marked": normal(3, 2), "plain": normal(3, 2, seed=1)}, normal(6, 3)

    def loss_fn(p, x):
        return losses.l2_loss(x @ p["marked"]).mean() + jnp.mean((x @ p["plain"]) ** 2)

    assert set(kfac_lite.describe(loss_fn, params, x).blocks.values()) == {"dense"}
    with pytest.warns(UserWarning, match="'plain' is the empirical Fisher"):
        got = kfac_lite.estimate_curvature(loss_fn, params, x, "exact").to_dense()
    each = x @ params["plain"]  # The gradient of one example's loss in its outputs.
    assert_close(got[:6, :6], np.kron(x.T @ x / 12, np.eye(2)))
    assert_close(got[6:, 6:], np.kron(x.T @ x / 6, each.T @ each / 6))
    with pytest.warns(UserWarning, match="not the Fisher"):
        kfac_lite.estimate_curvature(
            lambda w, x: jnp.exp(x @ w).mean(), params["plain"], x
        )
