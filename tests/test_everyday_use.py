"""Things that work with Adam, and so must work here."""

import contextlib
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from toys import assert_close, assert_same, flat, levels, normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._kfac import schedule
from kfac_lite._tracing import subsample

PARAMS, X = {"w": normal(5, 3), "b": normal(3)}, normal(16, 5) + 1
RULES = {
    "auto": {},
    "rms": {"step_rule": "rms"},
    "orthogonal": {"step_rule": "orthogonal"},
    "natural": {"step_rule": "natural"},
    "ekfac": {"inverse": "ekfac"},
    "adaptive": None,
}


def loss(p, x):
    return losses.l2_loss(x @ p["w"] + p["b"]).mean()


def make(name, loss_fn=loss, batch=X, **more):
    if RULES[name] is None:
        return kfac_lite.adaptive_kfac(loss_fn, batch, **more)
    return kfac_lite.kfac(1e-2, loss_fn, batch, **RULES[name], **more)


@pytest.mark.parametrize("periods", [(32, 64), (4, 16), (3, 7), (16, 4)])
def test_refreshes_fall_on_every_phase_of_any_period(periods):
    steps = np.arange(40_000, dtype=np.uint32)
    for due, period in zip(schedule.due(jnp.asarray(steps), *periods), periods):
        due = np.asarray(due)
        assert due[:8].all()
        start = 8 * period * 64
        assert (due[start : start + 20 * period].reshape(20, -1).sum(1) == 1).all()
    gathered = steps[np.asarray(schedule.due(jnp.asarray(steps), *periods)[0])]
    for cycle in (2, 3, 4, 8, 32):
        counts = np.bincount(gathered % cycle, minlength=cycle)
        assert counts.min() > 0.5 * counts.mean(), cycle


def test_inverses_are_built_on_a_step_that_gathers():
    gathering, inverting = schedule.due(jnp.arange(5000, dtype=jnp.uint32), 32, 64)
    assert (gathering | ~inverting).all()


@pytest.mark.parametrize("devices", [1, 4])
def test_a_subsample_holds_both_of_two_interleaved_groups(devices):
    x = jnp.tile(jnp.array([[1.0, 0.0], [0.0, 2.0]]), (6400, 1))

    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    def trace(x, axis_name=None):
        tx, w = kfac_lite.scale_by_kfac(loss_fn, x, axis_name=axis_name), jnp.eye(2)
        state = tx.update(w, tx.init(w), w, batch=x)[1]
        return kfac_lite.diagnostics(state).blocks["params"].traces["A"][0]

    mapped = jax.pmap(lambda x: trace(x, "data"), "data")(x.reshape(devices, -1, 2))
    assert float(mapped[0]) == pytest.approx(float(trace(x)), rel=1e-5)
    assert 0 < abs(mapped[0] - 2.5) < 0.1


@pytest.mark.parametrize("pooled", [False, True])
def test_thinning_leaves_a_head_after_pooling_all_its_rows(pooled):
    params = {"first": normal(2, 2), "second": normal(2, 2), "head": normal(2, 2)}
    x = normal(256, 400, 2)

    def loss_fn(p, x):
        x = jnp.tanh(x @ p["first"]) @ p["second"]
        return losses.l2_loss((x.mean(1) if pooled else x) @ p["head"]).mean()

    tx = kfac_lite.scale_by_kfac(loss_fn, x)
    state = jax.jit(tx.update)(params, tx.init(params), params, batch=x)[1]
    first, head, _ = state.estimates.weights
    assert head == 256 if pooled else subsample.ENOUGH_ROWS <= head == first < 256 * 100


def test_a_loss_that_takes_one_size_is_measured_whole():
    w, x = jnp.eye(2), normal(6400, 2)

    def rows(refusal):
        def loss_fn(w, x):
            if len(x) != 6400:
                raise refusal
            return losses.l2_loss(x @ w).mean()

        tx = kfac_lite.scale_by_kfac(loss_fn, x)
        return jax.jit(
            lambda: tx.update(w, tx.init(w), w, batch=x)[1].estimates.weights
        )()

    assert rows(TypeError) == 6400
    with pytest.raises(OSError, match="on a smaller batch"):
        rows(OSError)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("frozen", ["w", "b"])
def test_a_frozen_parameter_stays_where_it_is(name, frozen):
    more = {"cg_iterations": 3} if name == "adaptive" else {}
    tx = optax.chain(optax.freeze({k: k == frozen for k in PARAMS}), make(name, **more))
    params, _ = toys.train(tx, 30, PARAMS, X, loss)
    assert_same(params[frozen], PARAMS[frozen])
    assert loss(params, X) < 0.99 * loss(PARAMS, X)


def test_adaptive_follows_a_python_value_outside_jit():
    target = 1.0

    def loss_fn(p, x):
        return losses.l2_loss(x @ p["w"] + p["b"] - target).mean()

    tx = kfac_lite.adaptive_kfac(loss_fn, X, damping=1e-3)
    params, state = PARAMS, tx.init(PARAMS)
    for target in (1.0, -2.0):
        for _ in range(8):
            params, state = toys.make_step(tx, loss_fn)(params, state, X)
        assert_close(params["b"], np.full(3, target), 1e-2)


def test_curvature_follows_a_python_value_outside_jit():
    scale = {"now": 1.0}

    def loss_fn(p, x):
        return scale["now"] * loss(p, x)

    before = kfac_lite.ggn_vector_product(loss_fn, PARAMS, X, PARAMS)
    scale["now"] = 3.0
    assert_close(
        kfac_lite.ggn_vector_product(loss_fn, PARAMS, X, PARAMS), 3 * flat(before)
    )


@pytest.mark.parametrize("penalty", [0.1, 10.0])
def test_adaptive_minimises_what_the_gradients_come_from(penalty):
    y = normal(16, 3, seed=1)

    def fit(p, x):
        return losses.l2_loss(x @ p["w"] + p["b"], y).mean()

    def ridge(p, x):
        return fit(p, x) + penalty / 2 * optax.tree.norm(p, squared=True)

    params, _ = toys.train(kfac_lite.adaptive_kfac(fit, X), 150, PARAMS, X, ridge)
    rows = np.hstack([np.ones((16, 1)), X])
    want = np.linalg.solve(rows.T @ rows / 48 + penalty * np.eye(6), rows.T @ y / 48)
    assert_close(params, want, 1e-2)


def test_adaptive_ignores_clipping():
    tx = make("adaptive")
    clipped = optax.chain(optax.clip_by_global_norm(1e-3), tx)
    assert_close(*(toys.train(x, 5, PARAMS, X, loss)[0] for x in (clipped, tx)), 1e-3)


def test_python_values_in_a_batch_cost_a_compilation_only_where_needed(caplog):
    def loss_fn(p, batch):
        x = batch["x"][: batch["rows"]] * (1 + batch["step"])
        return loss(p, x if batch["mode"] == "plain" else 2 * x)

    def batch(step, rows=16, mode="plain"):
        names = [f"{step}-{i}.png" for i in range(16)]
        files = {"list": names, "array": np.array(names), "one": pathlib.Path(names[0])}
        return dict(x=X, step=step, id=2**40 + step, rows=rows, mode=mode, **files)

    tx = kfac_lite.scale_by_kfac(loss_fn, batch(0))
    state = tx.init(PARAMS)

    def trace_of_a(*args):
        _, new = tx.update(PARAMS, state, PARAMS, batch=batch(*args))
        return kfac_lite.diagnostics(new).blocks["w"].traces["A"][0] - 1

    trace_of_a(0)
    with jax.log_compiles():
        traces = [trace_of_a(step) for step in (1, 2)]
        assert "Compiling" not in caplog.text
        traces.append(trace_of_a(0, 4))
        assert "Compiling" in caplog.text
    squares = np.sum(X**2, 1)
    assert_close(traces, [4 * squares.mean(), 9 * squares.mean(), squares[:4].mean()])
    assert_close(trace_of_a(0, 16, "doubled"), 4 * np.sum(X**2) / 16)


def test_a_loss_may_read_an_array_of_strings():
    def loss_fn(p, batch):
        return loss(p, batch[0] * np.float32(batch[1] == "keep")[:, None])

    for kept in (16, 4):
        batch = X, np.array(["keep"] * kept + ["drop"] * (16 - kept))
        got = kfac_lite.hessian_vector_product(loss_fn, PARAMS, batch, PARAMS)
        want = toys.dense_hessian(lambda p, batch=batch: loss_fn(p, batch), PARAMS)
        assert_close(got, want @ flat(PARAMS))


@pytest.mark.parametrize("name", ["auto", "adaptive"])
def test_an_empty_batch_leaves_the_factors_alone(name):
    tx = make(name)
    params, state = toys.train(tx, 2, PARAMS, X, loss)
    for step in (toys.make_step(tx, loss), jax.jit(toys.make_step(tx, loss))):
        after, new = step(params, state, X[:0])
        assert toys.is_finite((after, new))
        traces = (kfac_lite.diagnostics(x).blocks["w"].traces for x in (state, new))
        assert_same(*traces)


CHECKS = {
    "rank promotion": lambda: [jax.numpy_rank_promotion("raise")],
    "leaks": lambda: [jax.checking_leaks()],
    "nans": lambda: [jax.debug_nans(), jax.disable_jit()],
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", ["swap", "auto", "natural", "ekfac", "adaptive"])
def test_a_healthy_step_passes_jaxs_own_checks(name, check):
    def loss_fn(p, x):
        x = jax.lax.conv(p["table"][x], p["conv"], (1,), "SAME").mean(1)
        z = jnp.tanh(x * p["scale"][None]) @ p["w"] + p["b"][None]
        return losses.softmax_cross_entropy(z, jnp.eye(3)).mean()

    # Without `jit`, each operation compiles once for each shape, so there are few.
    shapes = {"table": (3, 3), "conv": (3, 3, 2), "scale": (3,), "w": (3, 3), "b": (3,)}
    params = {k: normal(*x, seed=i) for i, (k, x) in enumerate(shapes.items())}
    x = jnp.array([[0, 1, 1], [2, 1, 0], [2, 2, 0]])
    grads = jax.jit(jax.grad(loss_fn))(params, x)
    with contextlib.ExitStack() as stack:
        for context in CHECKS[check]():
            stack.enter_context(context)
        tx = kfac_lite.kfac(1e-2) if name == "swap" else make(name, loss_fn, x)
        updates, _ = jax.jit(tx.update)(grads, tx.init(params), params, batch=x)
    assert flat(updates) @ flat(grads) < 0


@pytest.mark.parametrize("made_under_jit", [False, True])
def test_a_step_on_the_example_batch_leaks_no_tracer(made_under_jit):
    tx = make("auto", batch=jnp.asarray(X))

    def step(grads, x):
        own = make("auto", batch=x) if made_under_jit else tx
        return own.update(grads, own.init(PARAMS), PARAMS)[0]

    grads = jax.grad(loss)(PARAMS, X)
    with jax.checking_leaks():
        updates = jax.jit(step)(grads, X)
        jax.eval_shape(step, grads, X[:8])
    assert flat(updates) @ flat(grads) < 0


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore:These matrices")
@pytest.mark.parametrize(("level", "rule"), [(1, "auto"), (1, "rms"), (3, "auto")])
def test_a_step_can_be_differentiated(level, rule):
    params, batch = toys.make_params(float), toys.make_batch(dtype=float)
    params["unused"] = {"matrix": jnp.ones((2, 2)), "vector": jnp.ones(2)}
    options = {"estimator": "per_class"} if level == 3 else {}

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def after_training(params, rate):
        arguments = toys.model_arguments(level, batch=batch)
        tx = kfac_lite.kfac(rate, **arguments, step_rule=rule, **options)

        def step(carry, _):
            return toys.make_step(tx)(*carry, batch), None

        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=2)
        return toys.loss(params, toys.make_batch(seed=1, dtype=float))

    direction = jax.tree.map(lambda x: normal(*x.shape, seed=2), params), 1.0
    rate = jnp.float64(0.1)
    _, grads = after_training(params, rate)
    ahead, behind = (
        after_training(*optax.tree.add_scale((params, rate), h, direction))[0]
        for h in (1e-6, -1e-6)
    )
    assert_close(flat(grads) @ flat(direction), (ahead - behind) / 2e-6, 1e-5)


def test_an_injected_weight_decay_needs_params():
    tx = optax.inject_hyperparams(kfac_lite.kfac)(1e-2)
    with pytest.raises(ValueError, match=r"`params` is missing.*static_args"):
        jax.jit(tx.update)(PARAMS, tx.init(PARAMS))
    tx = optax.inject_hyperparams(kfac_lite.kfac, "weight_decay")(1e-2)
    exported = jax.export.export(jax.jit(tx.update))(PARAMS, tx.init(PARAMS))
    assert flat(exported.call(PARAMS, tx.init(PARAMS))[0]) @ flat(PARAMS) < 0


@pytest.mark.parametrize("name", ["auto", "natural", "ekfac", "adaptive"])
def test_a_step_is_exported_with_a_symbolic_batch_size(name):
    def loss_fn(p, x):
        x = jax.lax.conv(x[:, None], p["conv"], (1,), "SAME").reshape(-1, 5)
        # Equinox's layers are mapped like this, which puts the batch's axis last.
        layer = jax.vmap(lambda x: p["w"].T @ x + p["b"])
        return losses.l2_loss(layer(jax.nn.standardize(x, 0))).mean()

    params, more = PARAMS | {"conv": normal(2, 1, 3)}, {"estimator": "per_class"}
    tx = make(name, loss_fn, **more)
    step, state = jax.jit(toys.make_step(tx, loss_fn)), tx.init(params)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 5"), X.dtype)
    exported = jax.export.export(step)(params, state, batch)
    assert_close(exported.call(params, state, X[:7])[0], step(params, state, X[:7])[0])


@pytest.mark.parametrize("name", ["auto", "natural", "adaptive"])
def test_a_state_of_zeros_is_a_fresh_one(name):
    tx = make(name)
    params, state = toys.train(tx, 3, PARAMS, X, loss)
    got, want = (
        toys.train(tx, 3, params, X, loss, x)
        for x in (jax.tree.map(jnp.zeros_like, state), None)
    )
    assert_same(got, want)


def test_a_state_that_was_averaged_or_cast_is_refused():
    tx = make("auto")
    params, state = toys.train(tx, 3, PARAMS, X, loss)
    averaged = jax.tree.map(lambda a, b: (a + b) / 2, state, tx.init(params))
    for changed in (averaged, optax.tree.cast(state, jnp.bfloat16)):
        with pytest.raises((TypeError, ValueError), match="cast"):
            toys.train(tx, 1, params, X, loss, changed)


def test_outside_jit_a_loss_follows_the_values_that_it_closes_over():
    now = {}

    def loss_fn(p, x):
        return loss(p, x * now["scale"])

    for scale in (1.0, 3.0, jnp.float32(5), jnp.float32(7)):
        now["scale"] = scale
        if "tx" not in now:
            now["tx"] = kfac_lite.scale_by_kfac(loss_fn, X)
        _, state = now["tx"].update(PARAMS, now["tx"].init(PARAMS), PARAMS, batch=X)
        trace = kfac_lite.diagnostics(state).blocks["w"].traces["A"][0] - 1
        assert_close(trace, scale**2 * np.sum(X**2) / 16)


@pytest.mark.parametrize("rule", ["auto", "rms"])
@pytest.mark.parametrize("damping", [0.01, 0.1])
def test_the_quick_solver_serves_where_the_damping_is_known_to_suffice(rule, damping):
    def solvers(factory):
        tx = factory(1e-2, loss, X, step_rule=rule, damping=damping)
        traced = jax.jit(tx.update).trace(PARAMS, tx.init(PARAMS), PARAMS, batch=X)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        # Only the quick Newton-Schulz iteration runs in float16.
        return {
            "quick": "xf16" in text,
            "cholesky": "potrf" in text or "cholesky" in text,
        }

    plain = solvers(kfac_lite.kfac)
    injected = solvers(optax.inject_hyperparams(kfac_lite.kfac, "loss_fn"))
    assert plain["quick"] == (rule == "auto" or damping == 0.1) != plain["cholesky"]
    # A named rule cannot know how low an injected damping will go.
    assert injected == {"quick": rule == "auto", "cholesky": rule != "auto"}


@levels
def test_a_state_may_be_closed_over(level):
    tx, params, batch = toys.optimizer(level), toys.make_params(), toys.make_batch()
    state = tx.init(params)
    update = functools.partial(tx.update, state=state, params=params, batch=batch)
    assert_close(jax.jit(update)(params)[0], update(params)[0])
    assert jax.jit(lambda: kfac_lite.diagnostics(state).step)() == 0


def test_the_step_count_stops_and_refreshes_go_on():
    last = 2**31 - 1
    tx = kfac_lite.scale_by_kfac(
        damping=lambda step: jnp.where(step < 100, 9.0, 1.0), step_rule="rms"
    )
    state = tx.init(PARAMS)._replace(
        step=jnp.int32(last - 2), skipped_steps=jnp.int32(5)
    )
    update, changes = jax.jit(tx.update), 0
    for i in range(130):
        _, new = update(optax.tree.scale(1.0 + i, PARAMS), state)
        changes += (flat(new.estimates.factors) != flat(state.estimates.factors)).any()
        state = new
    report = kfac_lite.diagnostics(state)
    assert (report.step, report.damping) == (last, 1)
    assert 4 <= changes <= 6 and 0 <= report.blocks["w"].age <= 64


def test_under_vmap_most_steps_still_skip_the_refresh():
    tx, params = toys.optimizer(3), jax.tree.map(lambda x: x[None], toys.make_params())
    step = jax.vmap(toys.make_step(tx), (0, 0, None))
    jaxpr = jax.make_jaxpr(step)(params, jax.vmap(tx.init)(params), toys.make_batch())
    (branch,) = (
        x for x in jaxpr.eqns if x.primitive.name == "cond" and "cholesky" in str(x)
    )
    assert branch.invars[0].aval.shape == ()
