"""Each step rule and inverse, against its formula in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import toys
from toys import assert_close, flat, normal

import kfac_lite
from kfac_lite import linalg, losses
from kfac_lite._kfac import schedule
from kfac_lite.linalg import _iterations

pytestmark = pytest.mark.usefixtures("float64")


class Regression:
    """A layer with a bias whose factors are known, at a size that gets padded."""

    def __init__(self, inputs=5, rows=12, level=3):
        self.x = normal(rows, inputs) * (1 + np.arange(inputs) % 3) + 0.5
        self.y, self.mixing = normal(rows, 3, seed=1), normal(3, 3) + 2 * np.eye(3)
        self.params = {"w": normal(inputs, 3), "b": normal(3)}
        self.losses = toys.losses_at(level)
        self.grads = jax.jit(jax.grad(self.loss_fn))(self.params, self.x)
        self.d = self.matrix(self.grads)
        self.rows = np.hstack([self.x, np.ones((rows, 1))])
        self.a, self.g = self.rows.T @ self.rows / rows, self.mixing @ self.mixing.T

    def loss_fn(self, p, x):
        z = (x @ p["w"] + p["b"]) @ self.mixing
        return self.losses.l2_loss(z, self.y).sum(1).mean()

    def matrix(self, tree):
        return np.vstack([tree["w"], tree["b"]])

    def step(self, estimator="exact", **options):
        tx = kfac_lite.scale_by_kfac(
            self.loss_fn, self.x, estimator=estimator, **options
        )
        state = tx.init(self.params)
        return self.matrix(tx.update(self.grads, state, self.params, batch=self.x)[0])


def damped(factor, damping, power=-1):
    factor = factor + damping * np.trace(factor) / len(factor) * np.eye(len(factor))
    return scipy.linalg.fractional_matrix_power(factor, power).real


def sized(x):
    return 0.2 * x / np.sqrt(np.mean(x**2))


@pytest.mark.parametrize(
    ("inverse", "inputs", "tolerance"),
    [
        ("auto", 5, 1e-9),
        ("cholesky", 29, 1e-9),
        ("cholesky", 66, 1e-9),
        ("eigh", 66, 1e-9),
        ("ekfac", 5, 1e-9),  # G is the same for each row, so nothing needs correcting.
        ("newton_schulz", 66, 0.03),
    ],
)
def test_rms(inverse, inputs, tolerance):
    r = Regression(inputs)
    want = sized(damped(r.a, 0.2) @ r.d @ damped(r.g, 0.2))
    assert_close(r.step(damping=0.2, inverse=inverse, step_rule="rms"), want, tolerance)


@pytest.mark.parametrize("inverse", ["cholesky", "eigh", "ekfac"])
def test_orthogonal(inverse):
    r = Regression()
    a, g = damped(r.a, 0.1, -0.5), damped(r.g, 0.1, -0.5)
    want = sized(a @ scipy.linalg.polar(a @ r.d @ g)[0] @ g)
    assert_close(r.step(inverse=inverse, step_rule="orthogonal"), want, 0.08)


def test_polar():
    r = Regression()
    want = sized(scipy.linalg.polar(damped(r.a, 0.1) @ r.d @ damped(r.g, 0.1))[0])
    assert_close(r.step(step_rule="polar"), want, 0.08)


def deep_loss(normalise, shape=(12,)):
    def loss_fn(p, batch):
        x = jnp.tanh(p["table"][batch.reshape(shape)] @ p["first"])
        x = jax.nn.standardize(x) if normalise else x
        z = jnp.tanh(x @ p["second"]) @ p["head"]
        return losses.l2_loss(z, jnp.ones_like(z)).mean()

    return loss_fn


def deep_step(loss_fn, outputs=3, **options):
    shapes = {"table": (7, 4), "first": (4, 5), "second": (5, 6), "head": (6, outputs)}
    params = {n: normal(*s, seed=i) for i, (n, s) in enumerate(shapes.items())}
    batch = jnp.arange(12) % 7
    tx = kfac_lite.scale_by_kfac(loss_fn, batch, **{"estimator": "exact"} | options)
    grads = jax.jit(jax.grad(loss_fn))(params, batch)
    return tx.update(grads, tx.init(params), params, batch=batch)[0]


class DefaultRule:
    """The formulas of docs/mathematics.md for one layer, whose factors never change."""

    def __init__(self, a, g, hidden, damping=1.0):
        self.a, self.g, self.hidden, self.damping = a, g, hidden, damping
        self.gradients, self.sizes, self.noise, self.drift = [], [], 1.0, 0.0

    def step(self, gradient, weight):
        self.gradients.append(gradient)
        count, w = len(self.gradients), 0.15 / 1.85
        mean = np.average(self.gradients, 0, 0.85 ** np.arange(count)[::-1])
        m = np.average(
            [*self.gradients, gradient], 0, 0.85 ** np.arange(count + 1)[::-1]
        )
        kept = (np.abs(mean).mean() / np.abs(gradient).mean()) ** 2
        now = min((kept - w**2) / (w - w**2), 1)
        s = self.noise = max(self.noise + (now - self.noise) / 20, 0.03)
        noisy = np.interp(s, [0.5, 0.7], [0, 1])
        x = self.inverse(self.a, s, noisy) @ m @ self.inverse(self.g, s, noisy)
        if self.hidden:
            x, unit = sized(polar(x, 3)), sized(weight) / 0.2
            slope = np.clip(np.mean(gradient * unit) / np.abs(m).mean(), -1, 1)
            x += noisy * (0.2 * slope - np.mean(x * unit)) * unit
        else:
            self.sizes.append(np.mean(x**2) * np.mean(np.abs(gradient)) ** 2)
            self.sizes[-1] /= np.abs(m).mean() ** 2
            x /= np.average(self.sizes, 0, 0.99 ** np.arange(count)[::-1]) ** 0.5
        self.drift += (x - self.drift) / (1 + (count - 1) / 8)
        share = np.clip(1 / s - 2, 0, 16)
        return (x + share * self.drift) / np.sqrt(1 + share)

    def inverse(self, factor, s, noisy):
        damping, identity = s * self.damping, np.eye(len(factor))
        normalised = factor / np.trace(factor) * len(factor)
        return (1 + damping) * damped(normalised, damping) + 0.2 * noisy * identity


def polar(x, steps):
    """Applies the iterations' polynomials to the singular values themselves."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    s /= np.sum(s**4) ** 0.25
    for a, b, c in _iterations._polar_quintics(steps):
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


@pytest.mark.parametrize("quiet", [False, True])
@pytest.mark.parametrize("normalise", [False, True])
def test_the_default_step_is_one_formula_whatever_the_model(quiet, normalise):
    x, params = normal(40, 3) + 1, {"hidden": normal(3, 9), "head": normal(9, 1)}
    z = np.asarray(x @ params["hidden"])

    def rest(z, head):
        return (jax.nn.standardize(z) if normalise else jnp.tanh(z)) @ head

    def loss_fn(p, x):
        return losses.l2_loss(rest(x @ p["hidden"], p["head"])).sum(1).mean()

    jacobians = jax.vmap(jax.jacobian(rest), (0, None))(z, params["head"])
    g, h = np.einsum("nki,nkj->ij", jacobians, jacobians), rest(z, np.eye(9))
    rules = {
        "hidden": DefaultRule(np.asarray(x.T @ x), g, True),
        "head": DefaultRule(np.asarray(h.T @ h), np.eye(1), False),
    }
    tx = kfac_lite.scale_by_kfac(
        loss_fn, x, estimator="exact", statistics_period=1, inverse_period=1
    )
    update, state = jax.jit(tx.update), tx.init(params)
    for i in range(100):
        # A gradient that only bounces across a valley has no noise.
        grads = {
            k: (-1) ** i
            * normal(*w.shape, seed=1 if quiet else i)
            * (1 + 9 * (k == "head"))
            for k, w in params.items()
        }
        got, state = update(grads, state, params, batch=x)
        want = {k: rule.step(grads[k], params[k]) for k, rule in rules.items()}
        assert_close(got, want, 1e-8)
    noise = kfac_lite.diagnostics(state).noise
    assert noise < 0.05 if quiet else noise > 0.7


def test_layers_that_have_next_to_no_gradient_do_not_shorten_the_others():
    """Half of a LoRA's layers start so."""
    params = [normal(8, 8, seed=i) for i in range(4)]
    grads = [normal(8, 8, seed=4 + i) * (1e-6 if i % 2 else 1) for i in range(4)]
    tx = kfac_lite.scale_by_kfac()
    steps, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    np.testing.assert_allclose([np.mean(x**2) ** 0.5 for x in steps], 0.2, rtol=0.05)


@pytest.mark.parametrize("outputs", [3, 7, 2000])
def test_a_table_takes_adams_step_and_so_does_the_head_that_predicts_its_rows(outputs):
    step = deep_step(deep_loss(True), outputs, estimator="sampled")
    assert_close(np.abs(step["table"]), np.ones((7, 4)), 1e-9)
    assert np.allclose(np.abs(step["head"]), 1) == (outputs == 7)


def test_the_head_of_an_alphabet_that_is_narrower_than_the_model_is_like_any_other():
    def loss_fn(p, tokens):
        return losses.l2_loss(jnp.tanh(p["table"][tokens]) @ p["head"]).mean()

    params, x = {"table": normal(4, 6), "head": normal(6, 4, seed=1)}, jnp.arange(4)
    tx, grads = kfac_lite.scale_by_kfac(loss_fn, x), jax.grad(loss_fn)(params, x)
    step, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    assert np.mean(step["head"] ** 2) ** 0.5 == pytest.approx(1)
    assert np.abs(step["head"]).std() > 0.1  # Adam's first step would be all signs.


@pytest.mark.parametrize("others", [0, 2])
def test_a_vocabularys_head_may_have_a_bias_and_share_it_with_other_outputs(others):
    def loss_fn(p, tokens):
        x = jax.nn.standardize(p["table"][tokens])
        parts = [np.s_[:9], np.s_[9:]] if others else [np.s_[:]]
        outputs = [x @ p["head"][:, part] + p["bias"][part] for part in parts]
        return losses.l2_loss(jnp.hstack(outputs)).mean()

    shapes = {"table": (9, 4), "head": (4, 9 + others), "bias": (9 + others,)}
    params, x = {k: normal(*shape) for k, shape in shapes.items()}, jnp.arange(5)
    assert kfac_lite.describe(loss_fn, params, x).blocks["bias"] == "dense"
    tx, grads = kfac_lite.scale_by_kfac(loss_fn, x), jax.grad(loss_fn)(params, x)
    step, _ = tx.update(grads, tx.init(params), params, batch=x)
    for name in ("head", "bias"):
        assert_close(step[name], np.sign(grads[name]), 1e-6)


@pytest.mark.parametrize("rule", ["auto", "orthogonal"])
def test_only_the_default_shortens_the_step_of_a_layer_with_an_outsized_effect(rule):
    """A SIREN multiplies its first layer's output by a large number."""
    params, x = (
        [normal(2, 16), *(normal(16, 16, seed=i) / 4 for i in range(3))],
        normal(32, 2),
    )

    def sizes(gain):
        def loss_fn(weights, x):
            h = jnp.sin(gain * x @ weights[0])
            for w in weights[1:]:
                h = jnp.sin(h @ w)
            return losses.l2_loss(h, jnp.ones_like(h)).mean()

        tx = kfac_lite.scale_by_kfac(loss_fn, x, step_rule=rule)
        grads = jax.jit(jax.grad(loss_fn))(params, x)
        steps, _ = jax.jit(tx.update)(grads, tx.init(params), params, batch=x)
        return np.sqrt([np.mean(step**2) for step in steps])

    usual, outsized = sizes(1)[:-1], sizes(60)[:-1]
    np.testing.assert_allclose([*usual, *outsized[1:]], 0.2, rtol=0.15)
    assert (outsized[0] < usual[0] / 3) == (rule == "auto")


@pytest.mark.parametrize("normalise", [False, True])
def test_the_step_does_not_depend_on_how_the_rows_are_arranged(normalise):
    flat_rows, *others = (
        deep_step(deep_loss(normalise, shape)) for shape in [(12,), (3, 4), (2, 3, 2)]
    )
    for step in others:
        assert_close(step, flat_rows, 1e-9)


@pytest.mark.parametrize("inverse", ["auto", "ekfac"])
def test_endless_damping_leaves_the_gradients_direction_in_float32(inverse):
    with jax.enable_x64(False):
        r = Regression()
        got = r.step(damping=1e9, inverse=inverse)
        w = r.matrix(r.params)
    want = DefaultRule(np.eye(6), np.eye(3), True).step(r.d, w)
    assert_close(got, want, 1e-4)


def test_a_convolutions_input_factor_is_that_of_its_patches():
    x, w, mixing = normal(4, 1, 6) + 1, normal(2, 1, 3), np.array([[2.0, 1], [0, 1]])

    def loss_fn(w, x):
        return losses.l2_loss(jax.lax.conv(x, w, (1,), "VALID").mT @ mixing).mean()

    tx = kfac_lite.scale_by_kfac(loss_fn, x, estimator="exact", step_rule="rms")
    got, _ = tx.update(w, tx.init(w), w, batch=x)
    patches = np.lib.stride_tricks.sliding_window_view(x, 3, 2).reshape(-1, 3)
    a, g = damped(patches.T @ patches, 0.1), damped(mixing @ mixing.T, 0.1)
    assert_close(got, sized(g @ w[:, 0] @ a), 1e-9)


@pytest.mark.parametrize("inverse", ["cholesky", "ekfac"])
def test_natural_uses_pi_adjusted_damping(inverse):
    r = Regression()
    means = np.trace(r.a) / len(r.a), np.trace(r.g) / len(r.g)
    pi, root = np.sqrt(means[0] / means[1]), np.sqrt(0.03 * means[0] * means[1])
    a, g = r.a + pi * root * np.eye(len(r.a)), r.g + root / pi * np.eye(3)
    want = np.linalg.inv(a) @ r.d @ np.linalg.inv(g)
    options = {"step_rule": "natural", "damping": 0.03, "inverse": inverse}
    assert_close(r.step(**options), want, 1e-9)
    short = r.step(**options, norm_constraint=1e-3)
    assert_close(short, want * np.sqrt(1e-3 / np.sum(want * (a @ want @ g))), 1e-9)


def test_ekfac_measures_the_curvature_along_the_eigenvectors():
    w, x = normal(3, 2), normal(9, 3)

    def loss_fn(w, x):
        return losses.sigmoid_binary_cross_entropy(x @ w @ normal(2, 2), 1.0).sum()

    hessian = toys.dense_hessian(lambda w: loss_fn(w, x), w)
    p = jax.nn.sigmoid(x @ w @ normal(2, 2))
    g = normal(2, 2) @ np.diag((p * (1 - p)).sum(0)) @ normal(2, 2).T
    basis = np.kron(np.linalg.eigh(x.T @ x)[1], np.linalg.eigh(g)[1])
    grads = jax.jit(jax.grad(loss_fn))(w, x)
    want = basis @ (basis.T @ flat(grads) / np.diag(basis.T @ hessian @ basis))
    tx = kfac_lite.scale_by_kfac(
        loss_fn, x, estimator="exact", inverse="ekfac", step_rule="natural", damping=0.0
    )
    assert_close(tx.update(grads, tx.init(w), w, batch=x)[0], want, 1e-8)


def test_the_empirical_fisher_inverts_only_the_inputs():
    r = Regression(rows=40, level=2)
    want = sized(damped(r.a, 0.1) @ r.d)
    assert_close(r.step("auto", step_rule="rms"), want, 1e-9)


def test_tnt_takes_a_symmetric_root_along_each_axis():
    g = normal(4, 3, 2)
    tx = kfac_lite.scale_by_kfac(step_rule="rms")
    roots = [
        damped(np.einsum(spec, g, g), 0.1, -0.5)
        for spec in ("ijk,ljk->il", "ijk,ilk->jl", "ijk,ijl->kl")
    ]
    want = sized(np.einsum("ia,jb,kc,abc->ijk", *roots, g))
    assert_close(tx.update(g, tx.init(g))[0], want, 1e-9)


@pytest.mark.parametrize(
    ("shape", "rows"), [((2, 3, 5), 6), ((5, 2, 3, 2), 10), ((2, 1, 2, 2, 9), 8)]
)
def test_the_swap_takes_any_weight_for_a_matrix(shape, rows):
    g = normal(*shape)
    m, tx = np.reshape(g, (rows, -1)), kfac_lite.scale_by_kfac()
    a, b = damped(m @ m.T, 0.1, -0.5), damped(m.T @ m, 0.1, -0.5)
    want = sized(polar(a @ m @ b, 3)).reshape(shape)
    assert_close(jax.jit(tx.update)(g, tx.init(g))[0], want, 1e-9)


def test_a_wide_factor_is_kept_diagonal():
    r = Regression()
    want = sized(damped(np.diag(np.diag(r.a)), 0.1) @ r.d @ damped(r.g, 0.1))
    assert_close(r.step(max_factor_size=3, step_rule="rms"), want, 1e-9)


@pytest.mark.parametrize("widths", [(3, 3, 3), (3, 2, 2), (2, 3, 2)])
def test_layers_that_share_an_input_keep_their_own_steps(widths):
    x = normal(7, 4)
    inputs = {"k": x, "q": x, "v": x**2}
    params = {n: normal(4, w, seed=i) for i, (n, w) in enumerate(zip(inputs, widths))}
    gains = {n: normal(w, seed=i) for i, (n, w) in enumerate(zip(inputs, widths))}

    def loss_fn(p, x):
        z = [
            x @ p["k"] * gains["k"],
            x @ p["q"] * gains["q"],
            x**2 @ p["v"] * gains["v"],
        ]
        return losses.l2_loss(jnp.hstack(z)).sum()

    tx = kfac_lite.scale_by_kfac(loss_fn, x, estimator="exact", step_rule="rms")
    grads = jax.jit(jax.grad(loss_fn))(params, x)
    got = tx.update(grads, tx.init(params), params, batch=x)[0]
    for name, a in inputs.items():
        g = np.diag(gains[name] ** 2)
        want = sized(damped(a.T @ a, 0.1) @ grads[name] @ damped(g, 0.1))
        assert_close(got[name], want, 1e-9)


@pytest.mark.parametrize("idle", "abcd")
def test_only_a_block_with_nothing_to_measure_keeps_its_factors(idle):
    shapes = {"a": (3, 2), "b": (2, 2), "c": (2, 2), "d": (3, 2)}
    first = {n: normal(*s, seed=i) for i, (n, s) in enumerate(shapes.items())}
    tx = kfac_lite.scale_by_kfac(ema_decay=0.5)
    _, state = tx.update(first, tx.init(first))
    _, state = tx.update({n: x * 2 * (n != idle) for n, x in first.items()}, state)
    for name, block in kfac_lite.diagnostics(state).blocks.items():
        growth = 1 if name == idle else (0.5 + 4) / 1.5
        assert_close(block.traces["axis0"], growth * np.sum(first[name] ** 2), 1e-9)
        assert block.age == (name == idle)


def test_momentum_and_factors_are_unbiased_moving_averages():
    grads = [normal(3, 2, seed=i) for i in range(3)]
    tx = kfac_lite.scale_by_kfac(
        momentum=lambda step: 0.5, damping=lambda step: 1.0 + step, ema_decay=0.7,
        step_rule="rms",
    )  # fmt: skip
    state = tx.init(grads[0])
    for g in grads:
        got, state = tx.update(g, state)
    m = np.average([*grads, grads[-1]], 0, 0.5 ** np.arange(3, -1, -1))
    a = np.average([g @ g.T for g in grads], 0, [0.49, 0.7, 1])
    b = np.average([g.T @ g for g in grads], 0, [0.49, 0.7, 1])
    assert_close(got, sized(damped(a, 3, -0.5) @ m @ damped(b, 3, -0.5)), 1e-9)
    report = kfac_lite.diagnostics(state, spectra=True)
    assert_close(report.blocks["params"].traces["axis0"], np.trace(a), 1e-9)
    assert_close(
        report.blocks["params"].eigenvalues["axis1"], np.linalg.eigvalsh(b), 1e-9
    )
    assert report.damping == 3


def test_a_vector_takes_adams_step():
    ours, adam = kfac_lite.scale_by_kfac(momentum=0.0), optax.scale_by_adam(0, 0.99, 0)
    states = ours.init(normal(4)), adam.init(normal(4))
    for i in range(4):
        steps, states = zip(
            *(tx.update(normal(4, seed=i), s) for tx, s in zip((ours, adam), states))
        )
        assert_close(*steps, 1e-6)


def test_refreshes_start_on_every_step_and_settle_on_their_periods():
    tx = kfac_lite.scale_by_kfac(
        damping=lambda step: 1.0 + step, statistics_period=3, inverse_period=6
    )
    state, gathered, inverted = tx.init(normal(2, 2)), [], []
    for step in range(45):
        _, new = tx.update(normal(2, 2, seed=step), state)
        if (flat(new.estimates.factors) != flat(state.estimates.factors)).any():
            gathered.append(step)
        if (flat(new.cache) != flat(state.cache)).any():
            inverted.append(step)
        state = new
    due = np.array(schedule.due(jnp.arange(45, dtype=jnp.uint32), 3, 6))
    assert [gathered, inverted] == [np.flatnonzero(x).tolist() for x in due]
    assert gathered[:8] == inverted[:8] == [*range(8)]
    assert [sum(a <= x < b for x in inverted) for a, b in [(8, 16), (36, 42)]] == [4, 1]
    newest = max(step for step in gathered if step <= inverted[-1])
    assert kfac_lite.diagnostics(state).blocks["params"].age == 44 - newest


def test_adaptive_minimises_the_quadratic_model_in_its_plane():
    r = Regression()
    tx = kfac_lite.adaptive_kfac(r.loss_fn, r.x, estimator="exact", damping=0.5)
    params, state, last = r.params, tx.init(r.params), []
    curvature = np.kron(r.a, r.g)
    for _ in range(3):
        damping = float(kfac_lite.diagnostics(state).damping)
        grads = jax.grad(r.loss_fn)(params, r.x)
        d = r.matrix(grads)
        direction = damped(r.a, damping**0.5) @ d @ damped(r.g, damping**0.5)
        plane = np.stack([direction.ravel(), *last], 1)
        model = curvature + damping * np.diag(curvature).mean() * np.eye(d.size)
        want = -plane @ np.linalg.solve(plane.T @ model @ plane, plane.T @ d.ravel())
        updates, state = tx.update(grads, state, params, batch=r.x)
        assert_close(r.matrix(updates), want, 1e-8)
        params, last = optax.apply_updates(params, updates), [want]
        assert kfac_lite.diagnostics(state).damping < damping


def test_adaptive_rejects_a_step_that_raises_the_loss_and_recovers():
    def loss_fn(w, x):
        return losses.l2_loss(jnp.tanh(x @ w), jnp.zeros((1, 1))).sum()

    x, w = jnp.ones((1, 1)), jnp.full((1, 1), 2.0)
    tx = kfac_lite.adaptive_kfac(loss_fn, x, damping=0.01)
    step, state, history = jax.jit(toys.make_step(tx, loss_fn)), tx.init(w), []
    for _ in range(40):
        w, state = step(w, state, x)
        history.append(float(loss_fn(w, x)))
    assert history[0] == loss_fn(jnp.full((1, 1), 2.0), x)
    assert history == sorted(history, reverse=True)
    assert history[-1] < 1e-6
    assert kfac_lite.diagnostics(state).rejected_steps > 0


@pytest.mark.parametrize("seed", range(4))
def test_the_quick_root_is_close_and_bounds_the_condition(seed):
    rows = np.asarray(normal(1 + 20 * seed, 30, seed=seed)) * 10.0 ** (3 * seed - 4)
    matrix, damping = rows.T @ rows, [0, 0, 1, 1e11][seed]
    matrix_damped = matrix + max(damping, np.linalg.norm(matrix) / 1e4) * np.eye(30)
    root = np.asarray(linalg.quick_inverse_root(jnp.float32(matrix), damping), float)
    assert_close(np.linalg.eigvalsh(root @ matrix_damped @ root), np.ones(30), 0.02)
    assert np.isnan(linalg.quick_inverse_root(np.zeros((2, 2)))).all()


@pytest.mark.parametrize("rows", [1, 40, 400])
def test_the_quick_root_holds_in_float16(rows):
    x = np.asarray(normal(rows, 200)) / np.arange(1, 201) ** 0.5 * 1e-8
    matrix = x.T @ x
    damping = 0.1 * np.trace(matrix) / 200
    root = linalg.quick_inverse_root(jnp.float32(matrix), damping, jnp.float16)
    assert root.dtype == jnp.float32
    root = np.asarray(root, float)
    whitened = root @ (matrix + damping * np.eye(200)) @ root.T
    assert_close(np.linalg.eigvalsh(whitened), np.ones(200), 0.2 if rows == 1 else 0.1)
