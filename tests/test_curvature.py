"""`Curvature` and the exact products, against dense algebra in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
    with pytest.warns(UserWarning, match="not the Fisher"):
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


def two_layers(p, x):
    return jnp.tanh(x @ p["first"]["w"] + p["first"]["b"]) @ p["second"]


def two_layer_curvature(x=None, **options):
    params = {"first": {"w": normal(3, 4), "b": normal(4)}, "second": normal(4, 2)}
    x = normal(9, 3) if x is None else x

    def loss_fn(p, x):
        return losses.sigmoid_binary_cross_entropy(two_layers(p, x), 1.0).mean()

    found = kfac_lite.estimate_curvature(loss_fn, params, x, "exact", **options)
    return found, params, x


@pytest.mark.parametrize("ekfac", [False, True])
def test_scaling_the_diagonal_and_a_damping_for_each_layer(ekfac):
    curvature, v, _ = two_layer_curvature(ekfac=ekfac)
    dense, scaled = 7 * np.asarray(curvature.to_dense()), np.float64(7) * curvature
    assert_close(scaled.diagonal(), np.diag(dense), 1e-9)
    assert_close(scaled.trace(), np.trace(dense), 1e-9)
    damping = {"first": 0.3, "second": 2.0}
    damped = dense + np.diag([0.3] * 16 + [2.0] * 8)
    assert_close(scaled.solve(v, damping), np.linalg.solve(damped, toys.flat(v)), 1e-9)
    value, grads = jax.jit(jax.value_and_grad(scaled.logdet))(damping)
    assert_close(value, np.linalg.slogdet(damped)[1], 1e-9)
    inverse = np.diag(np.linalg.inv(damped))
    assert_close(grads, [inverse[:16].sum(), inverse[16:].sum()], 1e-9)


@pytest.mark.parametrize(
    ("damping", "message"),
    [
        ({"first": 1.0}, "no entry for 'second'"),
        ({"first": 1.0, "second": 1.0, "third": 1.0}, "entry 'third'"),
        ({"first": {"w": 1.0, "b": 2.0}, "second": 1.0}, "'first/w'.*'first/b'"),
        ({"first": np.ones(2), "second": 1.0}, "a scalar for each layer"),
    ],
)
def test_a_damping_tree_that_does_not_fit_is_named(damping, message):
    with pytest.raises(ValueError, match=message):
        two_layer_curvature()[0].logdet(damping)


def test_a_second_damping_needs_no_second_eigendecomposition():
    curvature, v, _ = two_layer_curvature()

    def decompositions(dampings, *given):
        def use(curvature=curvature):
            return [(d * curvature).solve(v, d) for d in dampings]

        text = jax.jit(use).lower(*given).as_text()
        return text.count("call @_all_spectra")

    assert decompositions([1.0, 2.0]) == 0
    assert decompositions([1.0, 2.0, 3.0], curvature) == 1


def test_ekfac_is_the_gauss_newton_diagonal_in_the_factors_eigenbasis():
    (plain, params, x), (ekfac, *_) = (
        two_layer_curvature(ekfac=k) for k in (False, True)
    )
    exact = toys.dense_ggn(
        lambda p: two_layers(p, x),
        lambda z: optax.sigmoid_binary_cross_entropy(z, 1.0).mean(),
        params,
    )
    for span in (slice(0, 16), slice(16, 24)):
        basis = np.linalg.eigh(plain.to_dense()[span, span])[1]
        want = basis * np.diag(basis.T @ exact[span, span] @ basis) @ basis.T
        assert_close(ekfac.to_dense()[span, span], want, 1e-7)

    halves = [two_layer_curvature(part, ekfac=True)[0] for part in (x[:3], x[3:])]
    mean = (halves[0].to_dense() + 2 * halves[1].to_dense())[16:, 16:] / 3
    want = basis * np.diag(basis.T @ mean @ basis) @ basis.T
    assert_close(halves[0].average(halves[1]).to_dense()[16:, 16:], want, 1e-7)


POOLED = {
    "dense": lambda p, x: (x @ p["w"] + p["b"]).mean(1),
    "time first": lambda p, x: (x.swapaxes(0, 1) @ p["w"] + p["b"]).mean(0),
    "flat": lambda p, x: (x.reshape(-1, 3) @ p["w"] + p["b"]).reshape(5, 4, 2).mean(1),
    "scan": lambda p, x: jax.lax.map(
        lambda x: x @ p["w"] + p["b"], x.swapaxes(0, 1)
    ).mean(0),
    "conv": lambda p, x: (
        jax.lax.conv(x[:, :1], p["w"].T[:, None], (1,), "SAME").mT + p["b"]
    ).mean(1),
}


@pytest.mark.parametrize("ekfac", [False, True])
@pytest.mark.parametrize("name", POOLED)
def test_reduce_is_exact_for_a_linear_layer_that_is_then_pooled(name, ekfac):
    params, x = {"w": normal(3, 2), "b": normal(2)}, normal(5, 4, 3)

    def loss_fn(p, x):
        return losses.l2_loss(POOLED[name](p, x) @ normal(2, 2)).mean()

    options = {"weight_sharing": "reduce", "ekfac": ekfac}
    got = kfac_lite.estimate_curvature(loss_fn, params, x, "exact", **options)
    want = toys.dense_hessian(lambda p: loss_fn(p, x), params)
    assert_close(got.to_dense(), want, 1e-9)


def test_the_two_parts_of_a_complex_prediction_give_its_real_covariance():
    w, x, phases = normal(3, 2), normal(1, 3), np.array([1 + 2j, 0.5 - 1j])

    def log_psi(w):
        return jnp.log(jnp.sum(jnp.exp(x @ w * phases)))

    def loss_fn(w, x):
        z = jnp.log(jnp.sum(jnp.exp(x @ w * phases), -1))
        return losses.l2_loss(z.real).sum() + losses.l2_loss(z.imag).sum()

    slope = np.ravel(jax.jacfwd(log_psi)(w))
    got = kfac_lite.estimate_curvature(loss_fn, w, x, "exact").to_dense()
    assert_close(got, np.outer(slope.conj(), slope).real, 1e-5)


def influence_correlations(seed, damping=1e-3):
    """Returns how well each solver's influence scores correlate with the exact ones."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(220, 8)) @ rng.normal(size=(8, 8)) / 3
    y = (3 * np.tanh(x @ rng.normal(size=(8, 3))) + rng.gumbel(size=(220, 3))).argmax(1)
    flat_params = np.r_[rng.normal(size=128) / 3, np.zeros(16), rng.normal(size=51) / 4]
    shapes = {"a": (8, 16), "b": 16, "c": (16, 3), "d": 3}
    unravel = ravel_pytree({k: jnp.zeros(shape) for k, shape in shapes.items()})[1]

    def predict(p, x):
        return jnp.tanh(x @ p["a"] + p["b"]) @ p["c"] + p["d"]

    def entropy(z, y):
        return losses.softmax_cross_entropy_with_integer_labels(z, y).mean()

    def loss_fn(p, batch):
        return entropy(predict(p, batch[0]), batch[1])

    batch, tx = (x[:200], y[:200]), optax.adamw(1e-2, weight_decay=0.1)
    gradient = jax.grad(lambda v, batch: loss_fn(unravel(v), batch))

    def step(_, carry):
        updates, state = tx.update(gradient(carry[0], batch), carry[1], carry[0])
        return carry[0] + updates, state

    trained = jax.lax.fori_loop(0, 200, step, (flat_params, tx.init(flat_params)))[0]
    grads = jax.jit(jax.vmap(gradient, (None, 0)))(trained, (x[:, None], y[:, None]))
    params = unravel(trained)
    exact = dense_ggn(
        lambda p: predict(p, x[:200]), lambda z: entropy(z, y[:200]), params
    )
    matrices = {
        "none": 0 * exact,
        "ekfac": estimate_curvature(
            loss_fn, params, batch, "exact", ekfac=True
        ).to_dense(),
        "kfac": estimate_curvature(loss_fn, params, batch, "exact").to_dense(),
        "layers": scipy.linalg.block_diag(exact[:144, :144], exact[144:, 144:]),
    }

    def scores(matrix):
        damped = matrix + damping * np.eye(195)
        return np.ravel(grads[200:] @ np.linalg.solve(damped, grads[:200].T))

    return {k: np.corrcoef(scores(exact), scores(x))[0, 1] for k, x in matrices.items()}


def test_influence_scores_follow_the_exact_ones():
    found = influence_correlations(1)
    assert found["none"] + 0.3 < min(found["kfac"], found["ekfac"]) < found["layers"]
