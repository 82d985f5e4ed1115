"""`gauss_newton` with no settings gives the right answer, and says how it ended."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import toys
from toys import assert_close, normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._gauss_newton import memory

pytestmark = pytest.mark.usefixtures("float64")


def fit(loss_fn, params, batches=((),), steps=200, before=None):
    """Steps until the status says to stop, and returns the parameters and a report."""
    tx = kfac_lite.gauss_newton(loss_fn, batches[0])
    tx = optax.chain(before, tx) if before else tx

    @jax.jit
    def step(params, state, batch):
        grads = jax.grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state, kfac_lite.diagnostics(state)

    state = tx.init(params)
    params = jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), params)
    for i in range(steps):
        params, state, report = step(params, state, batches[min(i, len(batches) - 1)])
        if report.status != "running" and i >= len(batches):
            break
    return params, report


def by_scipy(residuals, near, **options):
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    jacobian = jax.jit(jax.jacfwd(residuals))
    return scipy.optimize.least_squares(
        jax.jit(residuals), near, jacobian, x_scale="jac", **tight, **options
    )


LINE = np.linspace(0, 1, 40)
# Each has the function, where it is measured, the truth, and the first guess.
CURVES = {
    "a decay in seconds": (
        lambda b, t: b[0] * jnp.exp(-t / b[1]),
        1e-8 * LINE,
        [5, 2e-9],
        [1, 5e-9],
    ),
    "Arrhenius": (
        lambda b, t: b[0] * jnp.exp(-b[1] / 8.314 / t),
        300 + 100 * LINE,
        [1e13, 8e4],
        [1e12, 6e4],
    ),
    "a narrow peak": (
        lambda b, x: b[0] / b[2] * jnp.exp(-(((x - b[1]) / b[2]) ** 2) / 2),
        0.1 * LINE + 500,
        [3e8, 500.05, 0.015],
        [1e8, 500.04, 0.03],
    ),
    "Meyer's thermistor, from far away": (
        lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
        50 + 75 * LINE,
        [0.0056, 6181, 345],
        [2, 4e5, 2.5e4],
    ),
    "logistic growth, from a small amplitude": (
        lambda b, t: b[0] / (1 + jnp.exp(-b[1] * (t - b[2]))),
        100 * LINE,
        [8e4, 0.2, 45],
        [1e3, 1, 30],
    ),
}


def measured(name):
    curve, x, truth, _ = CURVES[name]
    y = curve(truth, x)
    return y + 1e-3 * y.std() * normal(len(x))


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_in_physical_units_has_scipys_fit_and_errors(name):
    (curve, x, truth, start), y = CURVES[name], measured(name)

    def loss_fn(b, _):
        return losses.l2_loss(curve(b, x), y).sum()

    got, report = fit(loss_fn, [float(x) for x in start])
    want = by_scipy(lambda b: curve(b, x) - y, truth)
    np.testing.assert_allclose(got, want.x, rtol=1e-6)
    assert report.status == "converged" and str(report.status) == "converged"
    assert report.loss == pytest.approx(want.cost)

    curvature = kfac_lite.estimate_curvature(loss_fn, got, (), "exact")
    variances = [curvature.solve(list(x), 0)[i] for i, x in enumerate(np.eye(len(got)))]
    norms = np.linalg.norm(want.jac, axis=0)
    inverse = np.linalg.pinv(want.jac / norms) / norms[:, None]
    np.testing.assert_allclose(variances, np.sum(inverse**2, 1), rtol=1e-4)
    logdet = -np.linalg.slogdet(inverse @ inverse.T)[1]
    assert curvature.logdet(0.0) == pytest.approx(logdet, abs=1e-3)


@pytest.mark.parametrize("start", [-3.0, 0.0, 1e-30])
def test_the_limit_on_a_step_keeps_no_parameter_from_crossing_or_leaving_zero(start):
    def loss_fn(b, _):
        return losses.l2_loss(jnp.sinh(b * LINE), np.sinh(2 * LINE)).sum()

    assert fit(loss_fn, start, steps=20)[0] == pytest.approx(2)


def test_many_curves_that_share_a_parameter_start_from_ones():
    s, heights = 10 * LINE, np.linspace(2, 100, 40)[:, None]

    def loss_fn(b, _):
        return losses.l2_loss(
            b[1:, None] * s / (b[0] + s), heights * s / (0.5 + s)
        ).sum()

    np.testing.assert_allclose(fit(loss_fn, jnp.ones(41))[0], np.append(0.5, heights))


def test_a_prior_that_settles_what_the_data_cannot_has_converged():
    """Only the prior tells the groups' offsets from the intercept."""
    groups, t = np.random.default_rng(0).integers(30, size=40), 10 * LINE
    y = 5 * normal(30)[groups] + t + normal(40, seed=1)

    def loss_fn(p, _):
        fitted = p[0][groups] + p[1] * t + p[2]
        return losses.l2_loss(fitted, y).sum() + 0.02 * jnp.sum(p[0] ** 2)

    got, report = fit(loss_fn, (jnp.zeros(30), 0.0, 0.0))
    assert abs(got[0].mean()) < 1e-4 and report.status == "converged"


def test_a_parameters_unit_changes_no_step():
    (curve, x, _, start), y = (
        CURVES["a decay in seconds"],
        measured("a decay in seconds"),
    )

    def after_three_steps(units):
        def loss_fn(b, _):
            return losses.l2_loss(curve(b * units, x), y).sum()

        return fit(loss_fn, start / units, steps=3)[0] * units

    want = after_three_steps(np.ones(2))
    np.testing.assert_allclose(after_three_steps(np.array([1e7, 1e-9])), want, 1e-8)


@pytest.mark.parametrize("as_a_layer", [False, True])
def test_a_line_against_years_in_float32(as_a_layer):
    years = np.arange(2000, 2021, dtype=np.float32)
    y = np.float32(0.02 * (years - 2000) + 14 + 0.05 * normal(21))

    def loss_fn(p, _):
        scaled = years[:, None] @ p["slope"] if as_a_layer else years * p["slope"]
        return losses.l2_loss(scaled + p["offset"], y).mean()

    with jax.enable_x64(False):
        got, _ = fit(loss_fn, {"slope": jnp.zeros(1), "offset": jnp.zeros(())})
    want = np.polyfit(np.float64(years), np.float64(y), 1)
    np.testing.assert_allclose([got["slope"][0], got["offset"]], want, rtol=2e-3)


@pytest.mark.parametrize("name", ["huber", "log_cosh", "cauchy"])
def test_a_robust_loss_that_starts_with_no_curvature(name):
    x = normal(60)
    y = 1000 + 3 * x + 0.3 * normal(60, seed=1) + 30 * (np.arange(60) < 3)
    each = {
        "huber": losses.huber_loss,
        "log_cosh": losses.log_cosh,
        "cauchy": lambda r: losses.custom(lambda r: jnp.log1p(r**2), r),
    }[name]

    def loss_fn(b, _):
        return each(b[0] + b[1] * x - y).mean()

    got, report = fit(loss_fn, jnp.zeros(2), steps=60)
    want = scipy.optimize.minimize(
        jax.jit(jax.value_and_grad(loss_fn)), [1000, 3], ((),), jac=True, tol=1e-12
    )
    np.testing.assert_allclose(got, want.x, rtol=1e-6)
    assert report.status == "converged"


def correlated():
    x = normal(200, 12) @ normal(12, 12, seed=1)
    return x, 1000 * x @ normal(12, seed=2) + 30 * normal(200, seed=3)


@pytest.mark.parametrize("each", [losses.huber_loss, losses.log_cosh])
def test_a_robust_loss_whose_labels_are_far_larger_than_its_scale(each):
    x, y = correlated()

    def loss_fn(w, _):
        return each(x @ w, y).mean()

    _, report = fit(loss_fn, jnp.zeros(12), steps=25)
    near = np.linalg.lstsq(x, y)[0]
    want = scipy.optimize.minimize(
        jax.jit(jax.value_and_grad(loss_fn)), near, ((),), jac=True, tol=1e-12
    )
    assert report.loss == pytest.approx(want.fun, rel=1e-5)


@pytest.mark.parametrize("on_their_kinks", [0, 20])
def test_least_absolute_deviations_match_a_linear_program(on_their_kinks):
    x, y = correlated()
    y = y * (np.arange(200) >= on_their_kinks)

    def loss_fn(w, _):
        return losses.custom(jnp.abs, x @ w - y).sum()

    parts = np.hstack([x, np.eye(200), -np.eye(200)])
    costs, bounds = np.arange(412) >= 12, [(None, None)] * 12 + [(0, None)] * 400
    want = scipy.optimize.linprog(costs, A_eq=parts, b_eq=y, bounds=bounds)
    assert fit(loss_fn, jnp.zeros(12))[1].loss == pytest.approx(want.fun, rel=1e-4)


def network(p, x):
    for w, b in p[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ p[-1][0] + p[-1][1]


def weights(*widths):
    pairs = enumerate(itertools.pairwise(widths))
    return [(normal(m, n, seed=i) / m**0.5, jnp.zeros(n)) for i, (m, n) in pairs]


@pytest.mark.parametrize("deep", [False, True])
def test_one_wild_value_in_the_first_batch_is_forgotten(deep):
    with jax.enable_x64(False):
        x = normal(64, 3)
        y = x @ normal(3, 1) / 2

        def loss_fn(p, x):
            return losses.l2_loss(x @ p[0] + network(p[1], x), y).mean()

        start = jnp.ones((3, 1)), weights(3, 8, 1) if deep else weights(3, 1)
        _, report = fit(loss_fn, start, [x.at[0, 0].set(1e6), x], steps=80)
    assert report.loss < 1e-6


def test_noisy_minibatches_end_near_adam():
    x = normal(6000, 4)
    y = jax.random.categorical(jax.random.key(0), 4 * network(weights(4, 16, 3), 2 * x))

    def loss_fn(p, rows):
        logits = network(p, x[rows])
        return losses.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    def held_out_losses(tx):
        def step(carry, rows):
            carry = toys.make_step(tx, loss_fn)(*carry, rows)
            return carry, loss_fn(carry[0], np.arange(5000, 6000))

        start = weights(4, 24, 24, 3)
        return jax.lax.scan(step, (start, tx.init(start)), batches)[1]

    batches = np.random.default_rng(0).integers(5000, size=(600, 32))
    ours = held_out_losses(kfac_lite.gauss_newton(loss_fn, batches[0]))
    adam = held_out_losses(optax.with_extra_args_support(optax.adam(3e-3)))
    assert ours.max() < 2 * adam[0] and ours[-1] < 1.1 * adam[-1]


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_a_plateau_is_left_and_noise_is_not_fitted(noise):
    """At first a wave looks like noise. Rows that are drawn twice look like none."""
    x = np.random.default_rng(0).uniform(-1, 1, (1200, 1))
    truth = np.sin(2 * x) if noise else np.sin(20 * x)
    x, y = jnp.array(x), jnp.array(truth + noise * normal(1200, 1))

    def loss_fn(p, rows):
        return losses.squared_error(network(p, x[rows]), y[rows]).mean()

    def step(carry, rows):
        return toys.make_step(tx, loss_fn)(*carry, rows), None

    def error(batches):
        (params, _), _ = jax.lax.scan(step, (start, tx.init(start)), batches)
        return jnp.mean((network(params, x) - truth) ** 2)

    runs = np.random.default_rng(0).integers(1200, size=(24, 150, 128))
    tx, start = kfac_lite.gauss_newton(loss_fn, runs[0, 0]), weights(1, 16, 16, 1)
    # A third of the runs miss a wave so fine. Taken for noise, nearly all would.
    assert (jax.lax.map(error, runs) < 0.01).sum() >= (24 if noise else 8)


CENTRE = np.array([1.0, -2.0, 0.5])
PRIORS = {
    "a power": lambda d: 1e4 * jnp.sum(d[:2] ** 2),
    "Optax": lambda d: 1e4 * optax.huber_loss(d[:2], delta=10).sum(),
    "a norm": lambda d: 1e4 * jnp.linalg.norm(d[1:] - d[:-1]) ** 2,
    "a product": lambda d: 1e4 * jnp.vdot(d[0] + d[1], d[0] + d[1]),
    "a quadratic form": lambda d: (
        d @ np.array([[1e4, 9e3, 0], [9e3, 1e4, 0], [0, 0, 0]]) @ d
    ),
    "a density": lambda d: -jax.scipy.stats.norm.logpdf(d[0], scale=0.01),
}


@pytest.mark.parametrize("name", PRIORS)
def test_an_unmarked_prior_has_its_curvature(name):
    x, y = normal(30, 3), normal(30, seed=1)

    def loss_fn(w, _):
        return losses.l2_loss(x @ w, y).mean() + PRIORS[name](w - CENTRE)

    got, _ = fit(loss_fn, jnp.array([0.3, 0.1, 0]), steps=12)
    hessian, slope = jax.hessian(loss_fn)(got, ()), jax.grad(loss_fn)(got, ())
    assert np.abs(np.linalg.solve(hessian, slope)).max() < 1e-6


def test_an_unmarked_boundary_condition_takes_the_steps_of_a_marked_one():
    x, start = np.linspace(0, 1, 24)[:, None], weights(1, 20, 20, 1)

    def with_ends(square):
        def loss_fn(p, _):
            slope = jax.vmap(jax.grad(lambda x: network(p, x)[0]))(x)
            ends = square(network(p, x[:1]) - 1).sum()
            return losses.l2_loss(slope + network(p, x)).mean() + 100 * ends

        return fit(loss_fn, start, steps=5)[0]

    assert_close(with_ends(optax.squared_error), with_ends(losses.squared_error), 1e-7)


def test_weight_decay_on_a_wide_network_is_a_diagonal():
    x, y, start = normal(8, 3), normal(8, 1), weights(3, 30, 30, 1)

    def loss_fn(p, _):
        decay = 1e3 * jnp.sum(p[0][0] ** 2) + 1e-2 * optax.tree.norm(p, squared=True)
        return losses.l2_loss(network(p, x), y).mean() + decay

    assert fit(loss_fn, start, steps=40)[1].gradient_norm < 1e-4


@pytest.mark.parametrize("rows", [4, 60])
def test_masked_entries_stay_and_the_rest_are_fitted(rows):
    x, y, start = normal(rows, 20), normal(rows, 20, seed=1), normal(20, 20, seed=2)
    mask = np.asarray(normal(20, 20, seed=3)) > -0.3

    def loss_fn(w, _):
        return losses.l2_loss(x @ w, y).sum()

    masking = optax.stateless(lambda grads, _: grads * mask)
    got, _ = fit(loss_fn, start, steps=30, before=masking)
    toys.assert_same(got[~mask], start[~mask])
    assert np.abs(jax.grad(loss_fn)(got, ()) * mask).max() < 1e-5


def test_a_backward_pass_with_a_loop_of_unknown_length():
    """The adjoint of an adaptive ODE solver has one."""

    @jax.custom_vjp
    def decay(rate):
        return jnp.exp(-rate * LINE)

    def backward(rate, g):
        def more(carry):
            i, total = carry
            t = jnp.asarray(LINE)[i]
            return i + 1, total - g[i] * t * jnp.exp(-rate * t)

        return jax.lax.while_loop(lambda x: x[0] < len(LINE), more, (0, 0.0))[1:]

    decay.defvjp(lambda rate: (decay(rate), rate), backward)

    def loss_fn(b, _):
        return losses.l2_loss(b[0] * decay(b[1]), 2 * np.exp(-3 * LINE)).sum()

    assert_close(fit(loss_fn, jnp.ones(2))[0], [2, 3], 1e-9)
    j = np.stack([np.exp(-LINE), -LINE * np.exp(-LINE)], 1)
    got = kfac_lite.ggn_vector_product(loss_fn, jnp.ones(2), (), jnp.arange(2.0))
    assert_close(got, j.T @ j[:, 1], 1e-12)


def test_each_way_of_ending_has_its_name():
    def loss_fn(w, y):
        return losses.l2_loss(w, y).sum()

    def stuck(w, y):  # Its gradient promises a gain that its value never shows.
        return loss_fn(w - jax.lax.stop_gradient(w), y)

    w, y = jnp.ones(2), jnp.arange(2.0)
    assert fit(loss_fn, w, [y], steps=1)[1].status == "running"
    for status, function, batch in [
        ("converged", loss_fn, y),
        ("limited by rounding", stuck, y),
        ("non-finite data", loss_fn, y * np.nan),
    ]:
        report = fit(function, w, [batch])[1]
        assert report.status == status and report.status.advice in repr(report)


def test_a_rejected_step_is_tried_again_at_once():
    def loss_fn(w, _):
        return losses.l2_loss(w + 1e4 * w**2, 1.0).sum()

    tx, w = kfac_lite.gauss_newton(loss_fn, (), damping=1e-9), jnp.zeros(())
    updates, state = tx.update(jax.grad(loss_fn)(w, ()), tx.init(w), w)
    assert loss_fn(updates, ()) < loss_fn(w, ())
    assert kfac_lite.diagnostics(state).rejected_steps > 0


def test_float32_fits_can_be_mapped_over_data_sets():
    with jax.enable_x64(False):
        x = jnp.linspace(0, 1, 20)

        def loss_fn(b, y):
            return losses.l2_loss(b[0] * jnp.exp(-b[1] * x), y).sum()

        @jax.jit
        def fitted(truth):
            y = truth[0] * jnp.exp(-truth[1] * x)
            step, b = (
                toys.make_step(tx := kfac_lite.gauss_newton(loss_fn, x), loss_fn),
                jnp.ones(2),
            )
            return jax.lax.fori_loop(0, 20, lambda _, c: step(*c, y), (b, tx.init(b)))[
                0
            ]

        truths = jnp.array([[2.0, 3.0], [500.0, 0.1]])
        np.testing.assert_allclose(jax.vmap(fitted)(truths), truths, rtol=1e-4)


def test_a_containers_limit_on_memory_is_heeded(tmp_path, monkeypatch):
    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    w, x = (jax.ShapeDtypeStruct(x, float) for x in [(3000,), (3000, 3000)])
    init = kfac_lite.gauss_newton(loss_fn, x).init
    jax.eval_shape(lambda w: init(w), w)
    (limit := tmp_path / "memory.max").write_text("100000000\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [limit])
    with pytest.raises(ValueError, match="too large"):
        jax.eval_shape(lambda w: init(w), w)
