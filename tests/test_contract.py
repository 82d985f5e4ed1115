"""What "drop-in" means: the optimizer inside Optax's wrappers and JAX's transforms."""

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
# This parts a kernel from its bias.
MASK = {"hidden": {"kernel": True, "bias": False}, "scale": False, "head": True}
with_loss = pytest.mark.parametrize("level", [2, 3])


@pytest.fixture(scope="module", params=[1, 2, 3])
def plain(request):
    """A level, with the parameters and the state after ten unwrapped steps."""
    return request.param, *toys.trained(request.param, 10)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def test_it_learns(plain):
    toys.assert_learned(plain[1])


def test_chain_with_a_schedule_and_keywords_meant_for_others(plain):
    level, want, _ = plain
    direction = kfac_lite.scale_by_kfac(**toys.model_arguments(level))
    assert isinstance(direction, optax.GradientTransformationExtraArgs)
    chain = optax.chain(
        optax.clip_by_global_norm(1e3),
        direction,
        optax.scale_by_learning_rate(optax.constant_schedule(3e-2)),
    )

    def update(*args, **kwargs):
        return chain.update(*args, value=1.0, grad=GRADS, **kwargs)

    tx = optax.GradientTransformationExtraArgs(chain.init, update)
    toys.assert_close(toys.train(tx)[0], want)


@levels
def test_init_needs_only_shapes(level):
    example = jax.eval_shape(lambda: BATCH)
    arguments = toys.model_arguments(level, batch=example)
    tx = kfac_lite.kfac(1e-2, **arguments, axis_name="unbound")
    state = tx.init(PARAMS)
    assert types(jax.eval_shape(tx.init, PARAMS)) == types(state)
    toys.assert_same(jax.jit(tx.init)(PARAMS), state)
    mapped = jax.vmap(tx.init)(jax.tree.map(lambda x: x[None], PARAMS))
    toys.assert_same(mapped, state)


def test_the_swap_needs_params_only_for_weight_decay():
    tx = kfac_lite.kfac(1e-2)
    state = tx.init(PARAMS)
    zeros = optax.tree.zeros_like(PARAMS)
    toys.assert_same(tx.update(GRADS, state), tx.update(GRADS, state, zeros))
    with pytest.raises(ValueError, match="`params` is missing"):
        kfac_lite.kfac(1e-2, weight_decay=0.1).update(GRADS, state)


@levels
def test_weight_decay_is_decoupled_and_masked(level):
    decayed, _ = toys.train(toys.optimizer(level, weight_decay=2.0, mask=MASK), 1)
    got = optax.tree.sub(decayed, toys.trained(level, 1)[0])
    toys.assert_close(got, jax.tree.map(lambda x, m: -6e-2 * m * x, PARAMS, MASK))


@levels
def test_masked_handles_half_a_layer(level):
    frozen = jax.tree.map(lambda m: not m, MASK)
    tx = optax.chain(
        optax.masked(toys.optimizer(level, example_params=PARAMS), MASK),
        optax.masked(optax.set_to_zero(), frozen),
    )
    params, state = toys.train(tx, 15, full=True)
    toys.assert_learned(params)
    toys.assert_same(params["hidden"]["bias"], PARAMS["hidden"]["bias"])
    blocks = kfac_lite.diagnostics(state).blocks
    assert set(blocks) == {"hidden/kernel", "head"}


@levels
def test_partition_between_two_of_ours_and_adam(level):
    ours = toys.optimizer(level, example_params=PARAMS)
    labels = {"hidden": {"kernel": "a", "bias": "b"}, "scale": "adam", "head": "b"}
    parts = {"a": ours, "b": ours, "adam": optax.adam(1e-2), "unused": ours}
    params, state = toys.train(optax.partition(parts, labels), full=True)
    toys.assert_learned(params)
    assert (toys.flat(params) != toys.flat(PARAMS)).all()
    assert kfac_lite.diagnostics(state).step == 10


@with_loss
def test_masked_names_what_is_missing(level):
    with pytest.raises(ValueError, match=r"'hidden/bias'.*example_params"):
        optax.masked(toys.optimizer(level), MASK).init(PARAMS)
    inner = toys.optimizer(level, example_params=PARAMS)
    with pytest.raises(ValueError, match="full_params=params"):
        toys.train(optax.masked(inner, MASK))
    with pytest.raises(ValueError, match="mask_compatible_extra_args"):
        tx = optax.masked(inner, MASK, mask_compatible_extra_args=True)
        toys.train(tx, full=True)


def injected(level, **options):
    factory = optax.inject_hyperparams(
        kfac_lite.kfac, static_args="loss_fn", hyperparam_dtype=jnp.float32
    )
    return factory(3e-2, **toys.model_arguments(level), **options)


def test_inject_hyperparams(plain):
    level, want, _ = plain
    tx = injected(level)
    step = jax.jit(toys.make_step(tx))
    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(10):
        params, state = step(params, state, BATCH)
    toys.assert_close(params, want)
    assert optax.tree.get(state, "learning_rate") == np.float32(3e-2)
    state = optax.tree.set(state, learning_rate=jnp.float32(0), damping=jnp.float32(2))
    after, state = step(params, state, BATCH)
    toys.assert_same(after, params)
    first = kfac_lite.diagnostics(tx.init(PARAMS)).damping
    assert kfac_lite.diagnostics(state).damping == pytest.approx(20 * first)


def test_inject_hyperparams_with_an_array_for_a_batch_and_a_shape_option():
    def loss_fn(params, x):
        return toys.loss_at(3)(params, {"x": x, "y": BATCH["y"]})

    factory = optax.inject_hyperparams(kfac_lite.kfac, ("loss_fn", "max_factor_size"))
    tx = factory(3e-2, loss_fn, BATCH["x"], max_factor_size=4)
    toys.assert_learned(toys.train(tx, batch=BATCH["x"], loss_fn=loss_fn)[0])
    with pytest.raises(ValueError, match="static_args"):
        tx = optax.inject_hyperparams(kfac_lite.kfac)(3e-2, max_factor_size=4)
        toys.train(tx)


def test_inject_hyperparams_stores_no_example_batch():
    x = toys.normal(37, 6)
    factory = optax.inject_hyperparams(kfac_lite.kfac, "loss_fn")
    tx = factory(3e-2, lambda p, x: toys.logits(p, x).var(), x)
    _, state = tx.update(GRADS, tx.init(PARAMS), PARAMS)
    assert x.shape not in map(jnp.shape, jax.tree.leaves(state))
    assert kfac_lite.diagnostics(state).used_example_batch


def test_inject_hyperparams_with_complex_weights():
    w, x = toys.normal(3, 2) + 1j * toys.normal(3, 2, seed=1), toys.normal(8, 3)
    arguments = 3e-2, lambda w, x: jnp.mean(jnp.abs(x @ w) ** 2), x
    found, want = (
        toys.train(factory(*arguments), 3, w, x, arguments[1])[0]
        for factory in (
            optax.inject_hyperparams(kfac_lite.kfac, "loss_fn"),
            kfac_lite.kfac,
        )
    )
    toys.assert_close(found, want)


def test_a_line_search_finds_its_own_value_in_the_state():
    def loss(params):
        return toys.loss(params, BATCH)

    search = optax.scale_by_backtracking_linesearch(8, store_grad=True)
    tx = optax.chain(toys.optimizer(3), search)

    @jax.jit
    def step(params, state):
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    carry = PARAMS, tx.init(PARAMS)
    for _ in range(10):
        carry = step(*carry)
    toys.assert_learned(carry[0])


def test_multi_steps_averages_gradients_and_steps_once(plain):
    level, want, _ = plain
    params, state = toys.train(optax.MultiSteps(toys.optimizer(level), 2), 20)
    toys.assert_close(params, want)
    assert kfac_lite.diagnostics(state).step == 10


def test_a_wrapper_that_drops_the_batch_trains_on_the_example(plain):
    level, want, _ = plain
    tx = optax.chain(optax.MultiSteps(toys.optimizer(level), 2))
    toys.assert_close(toys.train(tx, 20)[0], want)


@levels
def test_lookahead(level):
    tx = optax.lookahead(toys.optimizer(level, 5e-2), sync_period=2, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(PARAMS)
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(12):
        updates, state = update(jax.grad(toys.loss)(params.fast, BATCH), state, params)
        params = optax.apply_updates(params, updates)
    toys.assert_learned(params.slow)


def test_apply_if_finite_around_multi_steps(plain):
    level, want, _ = plain
    multi = optax.MultiSteps(toys.optimizer(level), 2)
    inner = optax.GradientTransformationExtraArgs(multi.init, multi.update)
    tx = optax.apply_if_finite(inner, 3)
    step = jax.jit(toys.make_step(tx))
    params, state = PARAMS, tx.init(PARAMS)
    for i in range(21):
        batch = BATCH | {"x": BATCH["x"] * (np.nan if i == 3 else 1)}
        params, state = step(params, state, batch)
    toys.assert_close(params, want)


@pytest.mark.parametrize("wrap", ["none", "inject", "partition", "adaptive"])
def test_tree_map_params_maps_each_moment_and_each_other_array(wrap):
    ours = toys.optimizer(3, step_rule="rms", example_params=PARAMS)
    labels = {"hidden": "a", "scale": "b", "head": "b"}
    tx = {
        "none": ours,
        "inject": injected(3, step_rule="rms"),
        "partition": optax.partition({"a": ours, "b": ours}, labels),
        "adaptive": toys.variant(3, None),
    }[wrap]
    state = tx.init(PARAMS)
    toys.assert_same(optax.tree_map_params(tx, lambda x: x, state), state)
    rest = [] if wrap == "partition" else [jax.tree.map(lambda x: x.size, PARAMS)]
    sizes = optax.tree_map_params(
        tx,
        lambda x, size=None: size or x.size,
        state,
        *rest,
        transform_non_params=lambda part: jax.tree.map(lambda x: -x.size, part),
    )
    assert jax.tree.structure(sizes) == jax.tree.structure(state)
    for (path, x), size in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(sizes)
    ):
        moments = ("first_moment[", "last_update")
        is_moment = any(name in jax.tree_util.keystr(path) for name in moments)
        assert size == (x.size if is_moment else -x.size), path


def test_one_trace_under_scan_with_donation(plain):
    level, want, trained = plain
    tx = toys.optimizer(level)
    assert types(tx.init(PARAMS)) == types(trained)
    step, traces = toys.make_step(tx), []

    def five_steps(carry):
        traces.append(1)
        return jax.lax.scan(lambda c, _: (step(*c, BATCH), None), carry, length=5)[0]

    run = jax.jit(five_steps, donate_argnums=0)
    for _ in range(2):
        params = toys.make_params()
        params, _ = run(run((params, tx.init(params))))
    toys.assert_close(params, want)
    assert len(traces) == 1


def test_eager_steps_match_compiled_ones(plain):
    level, want, _ = plain
    tx = toys.optimizer(level)
    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(10):
        params, state = toys.make_step(tx)(params, state, BATCH)
    toys.assert_close(params, want)


def test_vmap_trains_an_ensemble(plain):
    level, want, _ = plain
    tx = toys.optimizer(level)
    params = jax.tree.map(lambda x: jnp.stack([x, -x]), PARAMS)
    state = jax.vmap(tx.init)(params)
    step = jax.jit(jax.vmap(toys.make_step(tx), (0, 0, None)))
    for _ in range(10):
        params, state = step(params, state, BATCH)
    toys.assert_close(jax.tree.map(lambda x: x[0], params), want)


@levels
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_state_is_wide_and_updates_keep_their_type(level, dtype):
    with jax.enable_x64(dtype in ("float32", "float64")):
        start, batch = toys.make_params(dtype), toys.make_batch(dtype=dtype)
        tx = kfac_lite.kfac(3e-2, **toys.model_arguments(level, batch=batch))
        params, state = toys.train(tx, params=start, batch=batch)
        assert types(state) == types(tx.init(start))
        floats = {x.dtype.name for x in jax.tree.leaves(state) if x.dtype.kind in "fV"}
        assert floats == {"float64" if dtype == "float64" else "float32"}
        updates, _ = jax.eval_shape(tx.update, start, state, start, batch=batch)
        assert {x.dtype.name for x in jax.tree.leaves(updates)} == {dtype}
        toys.assert_learned(params)


@levels
def test_a_step_never_calls_the_host(level):
    tx = toys.optimizer(level)
    step = jax.make_jaxpr(toys.make_step(tx))(PARAMS, tx.init(PARAMS), BATCH)
    assert "cond" in str(step) and "callback" not in str(step)


def test_the_swap_takes_params_that_hold_more_than_is_trained():
    """Equinox's users pass the whole model, with its functions."""
    grads = {"w": jnp.ones((3, 2)), "activation": None}
    tx = kfac_lite.kfac(1e-2)
    model = {"w": 3 * grads["w"], "activation": jnp.tanh}
    updates, _ = tx.update(grads, tx.init(grads), model)
    assert (updates["w"] < 0).all()
