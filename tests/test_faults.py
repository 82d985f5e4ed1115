"""Bad numbers, odd models and wrong arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from toys import levels

import kfac_lite

PARAMS, BATCH = toys.make_params(), toys.make_batch()
GRADS = jax.grad(toys.loss)(PARAMS, BATCH)
VARIANTS = {
    "swap": (1, {}),
    "unmarked": (2, {}),
    "marked": (3, {}),
    "ekfac": (3, {"inverse": "ekfac"}),
    "products": (3, {"inverse": "newton_schulz", "step_rule": "polar"}),
    "orthogonal": (3, {"step_rule": "orthogonal"}),
    "natural": (3, {"step_rule": "natural", "norm_constraint": 1.0}),
    "adaptive": (3, None),
}
variants = pytest.mark.parametrize("name", VARIANTS)


def loss_at(level):
    """The toy loss, with a weight for each example and an offset for each logit."""

    def loss_fn(params, batch):
        logits = toys.logits(params, batch["x"]) + batch["offset"]
        entropy = toys.losses_at(level).softmax_cross_entropy_with_integer_labels
        return jnp.mean(entropy(logits, batch["y"]) * batch["weight"])

    return loss_fn


def batch_with(**changes):
    batch = BATCH | {"weight": jnp.ones(16), "offset": jnp.zeros(4)} | changes
    return jax.tree.map(np.asarray, batch)


def gradient(params, batch):
    return jax.grad(loss_at(2))(params, batch)


@functools.cache
def compiled(name):
    """Returns `init`, `update`, and a function that trains, each compiled once."""
    tx = toys.variant(*VARIANTS[name], loss_at, batch_with())
    update, grad = jax.jit(tx.update), jax.jit(gradient)

    def train(steps, batch, params=PARAMS, state=None):
        state = tx.init(params) if state is None else state
        batch = jax.device_put(batch)
        for _ in range(steps):
            updates, state = update(grad(params, batch), state, params, batch=batch)
            params = apply_updates(params, updates)
        return params, state

    return tx.init, update, train


apply_updates = jax.jit(optax.apply_updates)


def ours(state):
    return state if hasattr(state, "estimates") else state[0]


@variants
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_gradient_changes_nothing_but_a_count(name, bad):
    _, update, train = compiled(name)
    params, state = train(3, batch_with())
    for leaf in ("head", "scale"):
        grads = GRADS | {leaf: GRADS[leaf].at[0].set(bad)}
        updates, after = update(grads, state, params, batch=batch_with())
        assert not toys.flat(updates).any()
        assert kfac_lite.diagnostics(after).skipped_steps == 1
        toys.assert_same(ours(after)._replace(skipped_steps=0), ours(state))
    toys.assert_learned(train(15, batch_with(), params, after)[0])


def test_a_skipped_step_does_not_decay_the_weights():
    tx = kfac_lite.kfac(1e-2, weight_decay=0.1)
    updates, _ = tx.update(optax.tree.scale(np.nan, GRADS), tx.init(PARAMS), PARAMS)
    assert not toys.flat(updates).any()


@pytest.mark.parametrize("name", list(VARIANTS)[1:])
@pytest.mark.parametrize("good_steps", [0, 3])
def test_non_finite_statistics_leave_the_last_good_factors(name, good_steps):
    _, update, train = compiled(name)
    params, state = train(good_steps, batch_with())
    bad = batch_with(x=BATCH["x"].at[0, 0].set(np.nan))
    updates, after = update(GRADS, state, params, batch=bad)
    toys.assert_same(ours(after).estimates.factors, ours(state).estimates.factors)
    assert kfac_lite.diagnostics(after).skipped_statistics == 1
    assert toys.is_finite((updates, after))
    # The adaptive step cannot be judged on that batch, so it is not taken.
    assert toys.flat(updates).any() == (name != "adaptive")
    toys.assert_learned(train(15, batch_with(), params, after)[0])


@levels
def test_a_failed_factorisation_leaves_the_last_good_one(level):
    _, update, train = compiled(list(VARIANTS)[level - 1])
    params, (state, *rest) = train(3, batch_with())
    broken = jax.tree.map(lambda x: x * np.nan, state.estimates.factors)
    state = state._replace(estimates=state.estimates._replace(factors=broken))
    updates, after = update(GRADS, (state, *rest), params, batch=batch_with())
    report = kfac_lite.diagnostics(after)
    assert report.failed_factorizations == 2 and report.blocks["head"].age == 1
    toys.assert_same(after[0].cache, state.cache)
    assert toys.is_finite(updates) and toys.flat(updates).all()


ODD_BATCHES = {
    "zero inputs": {"x": 0 * BATCH["x"]},
    "duplicate columns": {"x": jnp.tile(BATCH["x"][:, :2], 3)},
    "large inputs": {"x": 1e6 * BATCH["x"]},
    "small inputs": {"x": 1e-6 * BATCH["x"]},
    "large loss": {"weight": jnp.full(16, 1e6, float)},
    "small loss": {"weight": jnp.full(16, 1e-6, float)},
    "impossible class": {"offset": jnp.array([0, 0, 0, -np.inf]), "y": BATCH["y"] % 3},
}
ODD_PARAMS = {
    "dead units": {"scale": jnp.arange(8.0) % 2},
    "zero last layer": {"head": jnp.zeros((8, 4))},
}


@variants
def test_odd_numbers_train(name):
    cases = {case: (PARAMS, batch_with(**x)) for case, x in ODD_BATCHES.items()}
    cases |= {case: (PARAMS | x, batch_with()) for case, x in ODD_PARAMS.items()}
    for case, (start, batch) in cases.items():
        params, state = compiled(name)[2](25, batch, start)
        assert toys.is_finite((params, state)), case
        assert loss_at(2)(params, batch) < 0.999 * loss_at(2)(start, batch), case
        assert kfac_lite.diagnostics(state).skipped_steps == 0, case


@pytest.mark.parametrize("name", list(VARIANTS)[:4])
def test_the_scale_of_the_loss_does_not_matter(name):
    train = compiled(name)[2]
    want, _ = train(5, batch_with())
    for case in ("large loss", "small loss"):
        toys.assert_close(train(5, batch_with(**ODD_BATCHES[case]))[0], want, 1e-3)


@variants
def test_a_fully_masked_batch_moves_nothing(name):
    train = compiled(name)[2]
    params, state = train(5, batch_with(weight=jnp.zeros(16)))
    toys.assert_same(params, PARAMS)
    toys.assert_learned(train(20, batch_with(), params, state)[0])


@variants
def test_training_resumes_after_2000_zero_gradients(name):
    _, update, train = compiled(name)
    params, state = train(2, batch_with())
    zeros = optax.tree.zeros_like(GRADS)
    masked = jax.device_put(batch_with(weight=jnp.zeros(16)))
    for _ in range(2000):
        updates, state = update(zeros, state, params, batch=masked)
    assert toys.is_finite(state) and np.abs(toys.flat(updates)).max() < 1e-9
    after, _ = train(30, batch_with(), params, state)
    assert toys.loss(after, BATCH) < 0.9 * toys.loss(params, BATCH)


@variants
def test_a_solved_problem_stays_solved(name):
    train = compiled(name)[2]
    params, state = train(500, batch_with())
    for _ in range(10):
        params, state = train(300, batch_with(), params, state)
        assert toys.loss(params, BATCH) < 1e-2
    assert toys.is_finite(state)


def regression(level):
    def loss_fn(params, batch):
        predictions = batch["x"] @ params["w"] + params["b"]
        return toys.losses_at(level).l2_loss(predictions, batch["y"]).mean()

    return loss_fn


@levels
def test_a_regression_at_its_optimum_stays_there(level):
    x, loss_fn = toys.normal(32, 5), regression(level)
    batch = {"x": x, "y": x @ toys.normal(5, 3)}
    tx = kfac_lite.kfac(3e-2, **toys.model_arguments(level, loss_fn, batch))
    step = toys.make_step(tx, loss_fn)

    def body(carry, _):
        return step(*carry, batch), loss_fn(carry[0], batch)

    params = {"w": jnp.zeros((5, 3)), "b": jnp.zeros(3)}
    _, losses = jax.lax.scan(body, (params, tx.init(params)), length=6000)
    # Factors made from gradients alone leave a jitter of a few steps' length.
    assert losses[1000:].max() < (1e-2 if level == 1 else 1e-9) * losses[0]


@levels
@pytest.mark.parametrize("inverse", ["cholesky", "eigh"])
def test_constant_inputs_with_almost_no_damping(level, inverse):
    batch = {"x": jnp.full((16, 5), 100.0), "y": toys.normal(16, 3)}
    params = {"w": toys.normal(5, 3), "b": jnp.zeros(3)}
    arguments = toys.model_arguments(level, regression(level), batch)
    tx = kfac_lite.kfac(1e-3, **arguments, damping=1e-12, inverse=inverse)
    step, state = jax.jit(toys.make_step(tx, regression(level))), tx.init(params)
    for _ in range(60):
        before, (params, state) = params, step(params, state, batch)
        assert (params["w"] != before["w"]).any()
    assert toys.is_finite((params, state))


@levels
@pytest.mark.filterwarnings("ignore:These matrices")
def test_tiny_scalar_and_unused_parameters_with_short_batches(level):
    def loss_fn(params, x):
        predictions = jnp.tanh(x @ params["w"]) * params["gain"]
        return toys.losses_at(level).l2_loss(predictions, 2 * jnp.tanh(x)).mean()

    unused = {"matrix": jnp.ones((3, 2)), "vector": jnp.ones(3), "empty": jnp.ones(0)}
    params = {"w": jnp.full((1, 1), 0.5, float), "gain": jnp.ones(()), "unused": unused}
    x = toys.normal(8, 1)
    tx = kfac_lite.kfac(3e-2, **toys.model_arguments(level, loss_fn, x))
    state, start = None, loss_fn(params, x)
    for size in (8, 1):
        params, state = toys.train(tx, 10, params, x[:size], loss_fn, state)
    assert toys.is_finite(state) and loss_fn(params, x) < 0.7 * start
    toys.assert_same(params["unused"], unused)


@levels
def test_wide_layers_keep_state_and_temporaries_small(level):
    def loss_fn(params, batch):
        hidden = params["table"][batch["words"]] + batch["x"] @ params["wide"]
        entropy = toys.losses_at(level).softmax_cross_entropy_with_integer_labels
        return entropy(hidden @ params["head"], batch["words"]).mean()

    shapes = {"table": (50_000, 16), "wide": (20_000, 16), "head": (16, 50_000)}
    params = {k: jax.ShapeDtypeStruct(x, jnp.float32) for k, x in shapes.items()}
    batch = {"words": jnp.zeros(4, int), "x": jnp.zeros((4, 20_000))}
    tx = kfac_lite.kfac(1e-2, **toys.model_arguments(level, loss_fn, batch))
    state = jax.eval_shape(tx.init, params)
    size = kfac_lite.tree.nbytes(params)
    assert kfac_lite.tree.nbytes(state) < 3 * size
    step = jax.jit(toys.make_step(tx, loss_fn)).lower(params, state, batch).compile()
    assert step.memory_analysis().temp_size_in_bytes < 10 * size


def kfac(loss_fn=toys.loss, **options):
    return kfac_lite.kfac(1e-2, loss_fn, BATCH, **options)


def update(tx, *args, **kwargs):
    return tx.update(GRADS, tx.init(PARAMS), *args, **kwargs)


MISTAKES = {
    "`batch` is missing": lambda: update(
        kfac(toys.loss_at(3), step_rule="natural"), PARAMS
    ),
    "`params` is missing": lambda: update(kfac(), batch=BATCH),
    "`example_batch` is missing": lambda: kfac_lite.kfac(1e-2, toys.loss),
    "`loss_fn` must be a function": lambda: kfac(0.9),
    "`loss_fn` must return.*scalar": lambda: kfac(lambda p, b: b["x"]).init(PARAMS),
    r"loss_fn\(params, \*batch\)`, and pass `\(x, y\)`": lambda: kfac(
        lambda params, x, y: 0.0
    ).init(PARAMS),
    r"pass `\(batch, key\)`": lambda: kfac(lambda params, batch, key: 0.0).init(PARAMS),
    "`optax.flatten` made": lambda: optax.flatten(kfac()).init(PARAMS),
    "Drop that wrapper": lambda: optax.contrib.split_real_and_imaginary(kfac()).init(
        optax.tree.scale(1j, PARAMS)
    ),
    "has_aux": lambda: kfac(lambda p, b: (toys.loss(p, b), 0)).init(PARAMS),
    "real.*scalar": lambda: kfac(lambda p, b: 1j * toys.loss(p, b)).init(PARAMS),
    "kfac_lite.losses": lambda: kfac(estimator="sampled").init(PARAMS),
    "natural.*marked": lambda: kfac(step_rule="natural").init(PARAMS),
    "adaptive_kfac.*marked": lambda: kfac_lite.adaptive_kfac(toys.loss, BATCH).init(
        PARAMS
    ),
    "`learning_rate`": lambda: kfac_lite.kfac("1e-2"),
    "`damping`": lambda: kfac(damping=-1.0),
    "`momentum`": lambda: kfac(momentum=1.0),
    "`ema_decay`": lambda: kfac(ema_decay=np.nan),
    "`inverse_period`": lambda: kfac(inverse_period=0),
    "`statistics_period`": lambda: kfac(statistics_period=2.5),
    "`max_factor_size`": lambda: kfac(max_factor_size=0),
    "`estimator`.*sampled": lambda: kfac(estimator="fisher"),
    "`inverse`.*cholesky": lambda: kfac(inverse="lu"),
    "`step_rule`.*rms": lambda: kfac(step_rule="adam"),
    "`norm_constraint` needs": lambda: kfac(norm_constraint=1e-3),
    "cannot be combined": lambda: kfac(step_rule="natural", estimator="empirical"),
    "too rough": lambda: kfac(step_rule="natural", inverse="newton_schulz"),
    "ekfac.*needs a `loss_fn`": lambda: kfac_lite.kfac(1e-2, inverse="ekfac"),
    "`axis_name` is 'data'": lambda: update(
        kfac(axis_name="data"), PARAMS, batch=BATCH
    ),
    "holds no K-FAC state": lambda: kfac_lite.diagnostics(optax.adam(1).init(PARAMS)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
