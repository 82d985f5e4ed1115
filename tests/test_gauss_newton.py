"""`gauss_newton`, against dense solves."""

import arrangements
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import toys
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from toys import assert_close, normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._gauss_newton import gram, jacobian, pace, rows, whitening
from kfac_lite._gauss_newton import step as steps

pytestmark = pytest.mark.usefixtures("float64")


def network(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]


def burgers(p, x):
    def u(point):
        return network(p, point)[0]

    def residual(point):
        slope = jax.grad(u)(point)
        return (
            slope[0]
            + u(point) * slope[1]
            - 0.1 * jax.grad(lambda y: jax.grad(u)(y)[1])(point)[1]
        )

    return jnp.concatenate([jax.vmap(residual)(x), jax.vmap(u)(2 * x[:2])])


def recurrent(p, x):
    h, _ = lax.scan(
        lambda h, x: (jnp.tanh(h @ p["u"] + x[:, None]), None), x @ p["w"], x.T
    )
    return (
        lax.scan(lambda h, w: (jnp.sin(h @ w), None), h, p["stack"])[0] * p["b"]
    ) @ p["v"]


def attention(p, x):
    h = p["table"][(jnp.abs(x) * 3).astype(int) % 5]
    h = nn.dot_product_attention(*[(h @ p["u"])[:, :, None]] * 3)[:, :, 0]
    return (h @ p["table"].T).reshape(-1, 5)


def convolution(p, x):
    h = jax.nn.relu(lax.conv(x[:, None], p["kernel"], (1,), "SAME") + p["b"][:, None])
    return nn.max_pool(h.mT, (2,))[:, 0] @ p["v"]


def wavefunction(p, x):
    matrices = (jnp.tanh(x @ p["w"]) * jnp.exp(p["b"])).reshape(-1, 2, 2)
    values = jnp.linalg.slogdet(matrices)[1]
    return values - values.mean()


# Each model has the parameters that take their own part of the Jacobian.
MODELS = {
    "several outputs": (network, ""),
    "derivatives": (burgers, ""),
    "scans": (recurrent, ""),
    "attention and a tied table": (attention, ""),
    "a convolution": (convolution, ""),
    "a centred determinant": (wavefunction, ""),
    "batch norm": (
        lambda p, x: jax.nn.standardize(jnp.tanh(x @ p["w"]), 0) @ p["v"],
        "",
    ),
    "neighbours": (lambda p, x: jnp.cumsum(jnp.tanh(x @ p["w"]), 0) @ p["v"], "w"),
    "low rank": (lambda p, x: jnp.sin(x @ (p["w"] + p["w2"] @ p["u"])), ""),
    "a mask": (lambda p, x: jnp.sin(x @ (p["w"] * np.tri(3, 4, 1)) + p["b"]), ""),
    "complex parts": (lambda p, x: jnp.sin(x @ (p["w"] + 1j * p["w2"])).imag, ""),
    "a Laplacian": (
        lambda p, x: jax.vmap(lambda x: jnp.trace(jax.hessian(network, 1)(p, x)[0]))(x),
        "",
    ),
    "a fallback": (lambda p, x: jnp.tanh(x @ jnp.exp(p["w"])) @ p["v"], "w"),
}
SHAPES = {
    "w": (3, 4), "w2": (3, 4), "b": (4,), "v": (4, 2), "u": (4, 4), "stack": (2, 4, 4),
    "table": (5, 4), "kernel": (4, 1, 2),
}  # fmt: skip


def parameters_of(predict, x):
    every = {
        k: normal(*shape, seed=i) / 2 for i, (k, shape) in enumerate(SHAPES.items())
    }
    grads = jax.jit(jax.grad(lambda p: jnp.sum(jnp.sin(predict(p, x)))))(every)
    return {k: x for k, x in every.items() if np.asarray(grads[k]).any()}


def step_of(loss_fn, params, x, grads, **options):
    tx = kfac_lite.gauss_newton(loss_fn, x, learning_rate=1.0, damping=0.01, **options)
    return jax.jit(tx.update)(grads, tx.init(params), params, batch=x)[0]


def dense_step(predict, likelihood, params, grads, damping=0.01):
    matrix = toys.dense_ggn(predict, likelihood, params)
    return -np.linalg.solve(matrix + damping * np.eye(len(matrix)), toys.flat(grads))


def squares(z):
    weights = 1 + np.arange(z.size).reshape(z.shape) % 3
    return jnp.mean(weights * losses.l2_loss(z, jnp.ones_like(z)))


@pytest.mark.parametrize("examples", [3, 50])
@pytest.mark.parametrize("name", MODELS)
def test_the_step_is_the_dense_solve_in_either_space(name, examples, monkeypatch):
    (predict, plain), x = MODELS[name], normal(examples, 3)
    params, seen = parameters_of(predict, x), []
    monkeypatch.setattr(gram, "_tile_rows", lambda: 16 if examples == 50 else 3)
    monkeypatch.setattr(
        gram.Part,
        "factored",
        property(lambda x: x.block.kernel is not None and not x.pull),
    )
    monkeypatch.setattr(gram, "jacobian_of", lambda *_: None)
    monkeypatch.setattr(jacobian, "_MOST_PASSES_ALONE", 0)
    original = jacobian.Structure.of
    monkeypatch.setattr(
        jacobian.Structure, "of", lambda *a: seen.append(original(*a)) or seen[0]
    )

    def loss_fn(p, x):
        return squares(predict(p, x))

    # A penalty makes this a gradient that `loss_fn` does not explain.
    grads = optax.tree.add_scale(jax.jit(jax.grad(loss_fn))(params, x), 0.01, params)
    want = dense_step(lambda p: predict(p, x), squares, params, grads)
    assert_close(step_of(loss_fn, params, x, grads), want, 1e-9)
    assert "".join(sorted(params)[i] for i in seen[0].plain) == plain


@pytest.mark.parametrize("examples", [3, 50])
@pytest.mark.parametrize("name", ["derivatives", "a centred determinant", "batch norm"])
def test_a_small_jacobian_gives_the_same_step(name, examples, monkeypatch):
    predict, x = MODELS[name][0], normal(examples, 3)
    params = parameters_of(predict, x)
    monkeypatch.setattr(jacobian, "_MOST_PASSES_ALONE", 0)
    monkeypatch.setattr(gram, "_tile_rows", lambda: 5)
    monkeypatch.delattr(gram, "_sum_over")
    got = step_of(lambda p, x: squares(predict(p, x)), params, x, params)
    want = dense_step(lambda p: predict(p, x), squares, params, params)
    assert_close(got, want, 1e-9)


@pytest.fixture
def any_layer(monkeypatch):
    """Lets every dense layer have K-FAC's metric, however small the problem is."""
    monkeypatch.setattr(whitening, "_WIDTH_RATIO", 0.1)
    monkeypatch.setattr(whitening, "_FEWEST_PLACES", 1)


@pytest.fixture
def whitened(any_layer, monkeypatch):
    """Gives K-FAC's metric to the step with a rate, which is a plain solve."""
    monkeypatch.setattr(steps, "Request", lambda: whitening.Request(range(9), 0.2))


@pytest.mark.parametrize(
    ("examples", "factored", "masked"),
    [(5, True, False), (5, False, True), (50, False, False)],
)
def test_the_metric_is_each_layers_kronecker_product(
    examples, factored, masked, whitened, monkeypatch
):
    monkeypatch.setattr(gram.Part, "factored", factored)
    x = normal(examples, 3)
    params = parameters_of(network, x)
    matrix = toys.dense_ggn(lambda p: network(p, x), squares, params)

    def kronecker(entries, shape):
        block = matrix[np.ix_(entries, entries)].reshape(shape * 2)
        a, g = np.einsum("iojo->ij", block), np.einsum("ioip->op", block)
        return np.kron(
            *(0.8 * f / f.diagonal().mean() + 0.2 * np.eye(len(f)) for f in (a, g))
        )

    # The leaves are b, v and w. A layer with a masked entry keeps the identity.
    first, second = np.r_[12:24, :4], np.r_[4:12]
    metric = scipy.linalg.block_diag(
        kronecker(first, (4, 4)), np.eye(8) if masked else kronecker(second, (4, 2))
    )
    order = np.argsort(np.r_[first, second])
    moving = np.flatnonzero((np.arange(24) != 4) | (not masked))
    metric = 0.01 * metric[np.ix_(order[moving], order[moving])]
    grads = params | {"v": params["v"].at[0, 0].multiply(not masked)}

    tx = kfac_lite.gauss_newton(
        lambda p, x: squares(network(p, x)),
        x,
        learning_rate=1.0,
        damping=0.01,
        momentum=0.5,
    )
    state, want, update = tx.init(params), np.zeros(24), jax.jit(tx.update)
    for _ in range(2):
        got, state = update(grads, state, params, batch=x)
        want[moving] = np.linalg.solve(
            matrix[np.ix_(moving, moving)] + metric,
            0.5 * metric @ want[moving] - toys.flat(grads)[moving],
        )
        assert_close(got, want, 1e-9)


@pytest.mark.parametrize("examples", [3, 50])
@pytest.mark.parametrize("name", ["scans", "batch norm", "complex parts"])
def test_an_undamped_step_is_exact_in_the_metric_too(name, examples, whitened):
    predict, x = MODELS[name][0], normal(examples, 3)
    params = parameters_of(predict, x)
    matrix = toys.dense_ggn(lambda p: predict(p, x), squares, params)

    def loss_fn(p, x):
        return squares(predict(p, x))

    grads = jax.jit(jax.grad(loss_fn))(params, x)
    tx = kfac_lite.gauss_newton(loss_fn, x, learning_rate=1.0, damping=1e-10)
    got = jax.jit(tx.update)(grads, tx.init(params), params, batch=x)[0]
    assert_close(-matrix @ toys.flat(got), grads, 1e-4)


def test_repeats_of_a_forward_pass_share_their_places(monkeypatch):
    """Burgers' equation runs the first layer seven times, on four different inputs."""
    x, seen, original = normal(3, 3), {}, gram.jacobian_of

    def spy(parts, shapes):
        seen.update({part.block.dims: part.places for part in parts})
        return original(parts, shapes)

    monkeypatch.setattr(gram, "jacobian_of", spy)
    params = parameters_of(network, x)
    tx = kfac_lite.gauss_newton(lambda p, x: squares(burgers(p, x)), x)
    jax.eval_shape(lambda p: tx.update(p, tx.init(p), p, batch=x), params)
    assert seen[4, 4] == 4


@pytest.mark.parametrize("f", [jnp.tanh, jnp.sinc, jnp.log2, jax.nn.gelu, jax.nn.silu])
def test_an_activations_derivatives_keep_examples_apart(f, monkeypatch):
    """New versions of JAX add primitives. An unknown one is right, but far slower."""

    def loss_fn(w, x):
        return squares(jax.vmap(jax.hessian(lambda x: f(x @ w).sum()))(x))

    w, x, tx = normal(2, 4), normal(9, 2), kfac_lite.gauss_newton(loss_fn, normal(9, 2))
    monkeypatch.setattr(jacobian, "_MOST_PASSES_ALONE", 0)
    monkeypatch.delattr(rows.Rows, "for_each_unit")
    jax.eval_shape(lambda w: tx.update(w, tx.init(w), w, batch=x), w)


@pytest.mark.parametrize("factored", [False, True])
def test_two_likelihoods_a_prior_and_a_frozen_parameter(factored, monkeypatch):
    monkeypatch.setattr(gram.Part, "factored", factored)
    x, labels = normal(4, 3), jnp.arange(4) % 2
    params = parameters_of(network, x) | {"u": normal(3, 3)}

    def predict(p):
        return network(p, x), jnp.tanh(x @ p["u"]), p["v"]

    def likelihood(z):
        entropy = losses.softmax_cross_entropy_with_integer_labels(z[0], labels)
        return entropy.mean() + losses.huber_loss(z[1], delta=0.8).sum() + squares(z[2])

    def loss_fn(p, _):
        return likelihood(predict(p))

    grads = jax.jit(jax.grad(loss_fn))(params, x) | {"b": jnp.zeros(4)}
    got, own = step_of(loss_fn, params, x, grads), {k: params[k] for k in "uvw"}
    want = dense_step(
        lambda p: predict(params | p), likelihood, own, [grads[k] for k in own]
    )
    assert_close(got, [np.zeros(4), want], 1e-9)


def test_spring_on_a_complex_wavefunction_takes_the_papers_steps():
    x, energies = normal(6, 3), normal(6) + 1j * normal(6, seed=1)
    params = {
        k: normal(*SHAPES[k]) / 2 + 0.3j * normal(*SHAPES[k], seed=1) for k in "bw"
    }
    energies -= energies.mean()

    def log_psi(p, x):
        return jnp.log(jnp.cosh(x @ p["w"] + p["b"])).sum(1)

    def loss_fn(p, x):
        change = log_psi(p, x) - lax.stop_gradient(log_psi(p, x))
        return losses.l2_loss(change - change.mean(), -energies).mean()

    options = {"damping": 1e-3, "momentum": 0.9, "norm_constraint": 1e-3}
    tx = kfac_lite.gauss_newton(
        loss_fn, x, learning_rate=lambda t: 0.03 / (1 + t) ** 2, **options
    )
    state, direction, update = tx.init(params), np.zeros(16), jax.jit(tx.update)
    for t in range(3):
        slopes = jax.jacobian(log_psi, holomorphic=True)(params, x)
        o = np.hstack([slopes["b"], slopes["w"].reshape(6, -1)])
        o = (o - o.mean(0)) / 6**0.5
        residual = -energies / 6**0.5 - 0.9 * o @ direction
        direction = 0.9 * direction + o.conj().T @ np.linalg.solve(
            o @ o.conj().T + 1e-3 * np.eye(6), residual
        )
        want = direction * min(
            0.03 / (1 + t) ** 2, 1e-3**0.5 / np.linalg.norm(direction)
        )
        grads = optax.tree.conj(jax.grad(loss_fn)(params, x))
        updates, state = update(grads, state, params, batch=x)
        assert_close(updates, want, 1e-9)
        params = optax.apply_updates(params, updates)


def regression(p, x):
    return losses.l2_loss(network(p, x), jnp.sin(x[:, :2])).mean()


def test_without_a_rate_the_loss_never_rises_and_ends_at_rounding():
    x = normal(8, 3)
    params, tx = parameters_of(network, x), kfac_lite.gauss_newton(regression, x)
    step, state, history = jax.jit(toys.make_step(tx, regression)), tx.init(params), []
    for _ in range(80):
        params, state = step(params, state, x)
        history.append(float(jax.jit(regression)(params, x)))
    assert np.all(np.diff(history) < 1e-30) and history[-1] < 1e-25


@pytest.mark.parametrize("predict", [burgers, network])
def test_the_metric_is_for_derivatives_on_fresh_batches(predict, monkeypatch):
    monkeypatch.setattr(whitening, "_WIDTH_RATIO", 1)
    x = normal(20, 64, 3)
    start = parameters_of(network, x[0])

    def loss_fn(p, x):
        return losses.l2_loss(predict(p, x) - jnp.sin(predict(start, 2 * x))).mean()

    def fits(least_identity):
        monkeypatch.setattr(pace, "LEAST_IDENTITY", least_identity)
        tx = kfac_lite.gauss_newton(loss_fn, x[0])
        step = toys.make_step(tx, loss_fn)

        @jax.jit
        def fit(x):
            carry = start, tx.init(start)
            return lax.scan(lambda c, x: (step(*c, x), None), carry, x)[0][0]

        return toys.flat(fit(x)), toys.flat(fit(x[np.zeros(20, int)]))

    (fresh, fixed), (plain_fresh, plain_fixed) = fits(0.1), fits(1)
    assert_close(fixed, plain_fixed, 1e-9)
    assert (np.abs(fresh - plain_fresh).max() > 1e-3) == (predict is burgers)


@pytest.mark.parametrize(
    ("bend", "length", "factor"),
    [(0, 1, 0.1), (10, 0.25, 0.1), (33, 0.16, 3), (90, 0.1, 10)],
)
def test_the_best_length_sets_the_damping(bend, length, factor):
    def loss_fn(w, x):
        return losses.l2_loss(w + bend * w**2, x).sum()

    w, x = jnp.zeros(1), jnp.ones(1)
    tx = kfac_lite.gauss_newton(loss_fn, x, damping=1e-9)
    updates, state = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, batch=x)
    assert [updates[0], state.damping / 1e-9] == pytest.approx([length, factor], 1e-4)


def test_the_path_undoes_a_residuals_second_and_third_derivatives():
    """The root of ``w + e w² + e w³ = 1`` is ``1 - 2 e``, to first order in e."""

    def loss_fn(w, x):
        return losses.l2_loss(w + 1e-3 * (w**2 + w**3), x).sum()

    w, x = jnp.zeros(1), jnp.ones(1)
    tx = kfac_lite.gauss_newton(loss_fn, x, damping=1e-9)
    updates, _ = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, batch=x)
    assert 1 - updates[0] == pytest.approx(2e-3, rel=0.1)


@pytest.mark.parametrize("rate", [None, 0.1])
def test_a_gradient_that_is_not_finite_is_skipped(rate):
    x = normal(4, 3)
    params = parameters_of(network, x)
    tx = kfac_lite.gauss_newton(regression, x, learning_rate=rate)
    grads = params | {"b": params["b"].at[1].set(jnp.nan)}
    updates, state = tx.update(grads, tx.init(params), params, batch=x)
    assert not toys.flat(updates).any() and toys.is_finite(state)
    assert (state.step, state.skipped_steps) == (0, 1)


def test_it_minimises_what_the_gradients_come_from():
    x, y = normal(16, 5), normal(16, seed=1)

    def fit(w, x):
        return losses.l2_loss(x @ w, y).mean()

    w, _ = toys.train(
        kfac_lite.gauss_newton(fit, x),
        60,
        jnp.ones(5),
        x,
        lambda w, x: fit(w, x) + w @ w,
    )
    assert_close(w, np.linalg.solve(x.T @ x / 16 + 2 * np.eye(5), x.T @ y / 16), 1e-6)


def test_float32_says_when_it_is_the_limit_and_a_failure_still_takes_a_step():
    with jax.enable_x64(False):
        x = jnp.tile(normal(2, 3), (4, 1))
        start = parameters_of(network, x)
        tx = kfac_lite.gauss_newton(
            regression, x, learning_rate=0.1, damping=1e-20, momentum=0.5
        )
        params, state = toys.train(tx, 2, start, x, regression)
        with pytest.warns(UserWarning, match="float64"):
            assert kfac_lite.diagnostics(state).failed_factorizations == 2
        assert regression(params, x) < regression(start, x)
        assert toys.is_finite(state)


def test_a_batch_that_is_too_large_is_refused_from_its_shapes():
    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    w, x = (jax.ShapeDtypeStruct(x, float) for x in [(2000, 1000), (10_000, 2000)])
    with pytest.raises(
        ValueError, match=r"10,000,000 residuals.*batch of about \d+ examples"
    ):
        jax.eval_shape(kfac_lite.gauss_newton(loss_fn, x).init, w)


def test_a_wide_network_needs_no_jacobian():
    shapes = {"w": (1000, 2000), "b": (2000,), "v": (2000, 2)}
    params = {k: jax.ShapeDtypeStruct(x, float) for k, x in shapes.items()}
    x = jax.ShapeDtypeStruct((512, 1000), float)
    tx = kfac_lite.gauss_newton(regression, x)
    step = jax.jit(tx.update).lower(
        params, jax.eval_shape(tx.init, params), params, batch=x
    )
    assert (
        step.compile().memory_analysis().temp_size_in_bytes
        < 30 * kfac_lite.tree.nbytes(params)
    )


WAYS = "Auto", "Explicit", "shard_map", "pmap"


def on_devices(way, step, x):
    """Returns `step(x)`, with the examples shared among eight devices."""
    if way == "pmap":
        return kfac_lite.parallel.first(jax.pmap(step, "data")(x.reshape(8, -1, 3)))
    mesh = arrangements.make_mesh(AxisType["Auto" if "map" in way else way])
    if way == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=P("data"), out_specs=P())
    with jax.set_mesh(mesh):
        return jax.jit(step)(arrangements.put(x, mesh, P("data")))


@pytest.mark.parametrize("examples", [8, 32])
@pytest.mark.parametrize("way", WAYS)
def test_devices_share_the_rows_of_a_centred_model(way, examples):
    x, axis = normal(examples, 3), "data" if "map" in way else None
    params = parameters_of(network, x)

    def predict(p, x, axis=None):
        z = network(p | {"b": jnp.sin(p["b"])}, x)[:, 0]
        return z - kfac_lite.parallel.mean(z.mean(), axis)

    def loss_fn(p, x):
        return losses.l2_loss(predict(p, x, axis), x[:, 0]).mean()

    tx = kfac_lite.gauss_newton(
        loss_fn, x[:1], learning_rate=1.0, damping=0.01, axis_name=axis
    )

    def step(x):
        return tx.update(params, state, params, batch=x)[0]

    state = tx.init(params)
    got = on_devices(way, step, x)
    want = dense_step(
        lambda p: predict(p, x), lambda z: jnp.mean(z**2) / 2, params, params
    )
    assert_close(got, want, 1e-9)


@pytest.mark.parametrize("way", WAYS)
def test_devices_share_the_search_and_find_one_devices_step(way, any_layer):
    x = normal(16, 3)
    params = parameters_of(network, x) | {"gain": jnp.array(2.0)}

    def loss_fn(p, x):
        z = p["gain"] * network(p, x)[:, 0]
        return losses.l2_loss(z, x[:, 0]).mean() + 0.1 * jnp.sum(p["b"] ** 2)

    def step(axis):
        tx = kfac_lite.gauss_newton(loss_fn, x[:1], axis_name=axis)
        state, grads = tx.init(params), jax.grad(loss_fn)(params, x)
        # After another batch with smooth residuals, the last layer is whitened.
        seen = state.pace._replace(checksum=jnp.uint32(2), smooth=jnp.ones(()))
        state = state._replace(pace=seen)
        return lambda x: tx.update(grads, state, params, batch=x)

    got, state = on_devices(way, step("data" if "map" in way else None), x)
    want, alone = step(None)(x)
    assert_close((got, state.damping), (want, alone.damping), 1e-8)


MISTAKES = {
    "gauss_newton.*marked": lambda: kfac_lite.gauss_newton(
        toys.loss, toys.make_batch()
    ).init(toys.make_params()),
    "`momentum` needs a `learning_rate`": lambda: kfac_lite.gauss_newton(
        regression, (), momentum=0.9
    ),
    "`damping` must be.*above 0": lambda: kfac_lite.gauss_newton(
        regression, (), damping=0.0
    ),
    "needs a `loss_fn`": lambda: kfac_lite.gauss_newton(None, None),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
