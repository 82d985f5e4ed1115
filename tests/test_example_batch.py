"""With no `batch=`, statistics come from the batch that the optimizer was made with."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from toys import assert_close, assert_same, normal

import kfac_lite
from kfac_lite import losses

PARAMS, BATCH, OTHER = toys.make_params(), toys.make_batch(), toys.make_batch(seed=1)
GRADS, LOSS = jax.grad(toys.loss)(PARAMS, BATCH), toys.loss_at(3)


def update(tx, **extra):
    return jax.jit(tx.update)(GRADS, tx.init(PARAMS), PARAMS, **extra)


def on(example):
    return kfac_lite.kfac(3e-2, LOSS, example)


def test_the_example_stands_in_and_a_batch_that_is_given_wins():
    (got, state), (want, passed) = update(on(BATCH)), update(on(OTHER), batch=BATCH)
    assert_close(got, want, 1e-5)
    assert kfac_lite.diagnostics(state).used_example_batch
    assert not kfac_lite.diagnostics(passed).used_example_batch


@pytest.mark.parametrize(
    "example",
    [jax.eval_shape(lambda: BATCH), jax.tree.map(jnp.ones_like, BATCH)],
    ids=["shapes", "constant"],
)
def test_a_dummy_that_can_be_told_is_refused_with_both_fixes(example):
    with pytest.raises(ValueError, match=r"real batch.*batch=batch"):
        update(on(example))


@pytest.mark.parametrize("factory", [kfac_lite.adaptive_kfac, kfac_lite.gauss_newton])
def test_a_step_whose_length_rests_on_curvature_needs_its_batch(factory):
    with pytest.raises(ValueError, match=r"`batch` is missing.*`kfac`.*batch=batch"):
        update(factory(LOSS, BATCH))


def test_the_example_is_copied_and_never_stored():
    arrays, buffers = toys.make_batch(size=37), jax.device_get(toys.make_batch(size=37))
    buffers = jax.tree.map(np.array, buffers)
    want, *made = on(toys.make_batch(size=37)), on(arrays), on(buffers)
    arrays["x"].delete()
    buffers["x"][:] = np.nan
    want = update(want)
    for tx in made:
        assert_same(update(tx), want)
    factory = optax.inject_hyperparams(kfac_lite.kfac, ("loss_fn", "example_batch"))
    got, state = update(factory(3e-2, LOSS, toys.make_batch(size=37)))
    assert_close(got, want[0], 1e-5)
    assert not any(37 in x.shape for x in jax.tree.leaves(state))


HOISTED = """
import jax, kfac_lite, numpy as np, toys
params, batch = toys.make_params(), toys.make_batch(512)
tx = kfac_lite.kfac(3e-2, toys.loss, batch)
lowered = jax.jit(tx.update).lower(params, tx.init(params), params)
print(np.asarray(batch["x"]).tobytes().hex().upper()[:64] in lowered.as_text())
"""


def test_the_example_is_no_part_of_a_program_once_jax_hoists_its_constants():
    """That is the default from jax 0.12, and before it takes this variable."""
    here = Path(__file__).parent
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (here, here.parent)))}
    if jax.__version_info__ < (0, 12):
        control = subprocess.check_output([sys.executable, "-c", HOISTED], env=env)
        assert control == b"True\n"
        env["JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS"] = "1"
    assert (
        subprocess.check_output([sys.executable, "-c", HOISTED], env=env) == b"False\n"
    )


def test_under_pmap_the_example_counts_as_it_does_on_one_device():
    def train(**options):
        tx = kfac_lite.kfac(3e-2, LOSS, BATCH, estimator="exact", **options)

        def step(state, _):
            return tx.update(GRADS, state, PARAMS)[::-1]

        return jax.lax.scan(step, tx.init(PARAMS), length=3)[1]

    mapped = jax.pmap(lambda _: train(axis_name="devices"), "devices")(jnp.arange(2))
    assert_close(jax.tree.map(lambda x: x[1], mapped), train(), 1e-4)


def test_the_examples_rows_count_once_over_steps_and_devices():
    tx = kfac_lite.kfac(3e-2, LOSS, BATCH, axis_name="devices")

    def rows(batch):
        def step(state, _):
            return tx.update(GRADS, state, PARAMS, batch=batch)[1], None

        state = jax.lax.scan(step, tx.init(PARAMS), length=3)[0]
        return state[0].estimates.example_rows

    two = jax.tree.map(lambda *x: jnp.stack(x), BATCH, OTHER)
    fixed, fresh = jax.pmap(lambda x: (rows(None), rows(x)), "devices")(two)
    assert (fixed == 16).all() and (fresh == 0).all()


def test_an_example_with_fewer_rows_than_a_factor_is_wide_is_damped_more():
    def loss_fn(w, x):
        return kfac_lite.losses.l2_loss(x @ w).mean()

    w, x = toys.normal(12, 12), toys.normal(3, 12)

    def step(damping, **batch):
        tx = kfac_lite.scale_by_kfac(loss_fn, x, damping=damping, estimator="per_class")
        return jax.jit(tx.update)(w.T, tx.init(w), w, **batch)[0]

    assert_close(step(0.1), step(0.4, batch=x), 1e-4)


def mixture(params, batch):
    x, expert, _ = batch
    hidden = jnp.einsum("bi,eio->beo", x, params["experts"])
    return (hidden * jax.nn.one_hot(expert, 2)[..., None]).sum(1) @ np.eye(3)


@pytest.mark.parametrize("dummy", ["noise", "one expert", "one class"])
def test_a_misleading_example_does_not_change_the_answer(dummy):
    x, expert = normal(256, 4) + 0.5, jnp.arange(256) % 2
    y = jax.random.categorical(jax.random.key(0), x[:, :3] * (1 - 2 * expert[:, None]))
    data = x, expert, y
    example = {
        "noise": (100 * normal(8, 4) * np.array([1, 0, 0, 1]), expert[:8], y[:8]),
        "one expert": jax.tree.map(lambda x: x[expert == 0][:32], data),
        "one class": jax.tree.map(lambda x: x[y == 0][:32], data),
    }[dummy]

    def loss_fn(params, batch):
        entropy = losses.softmax_cross_entropy_with_integer_labels
        return entropy(mixture(params, batch), batch[2]).mean()

    def final_loss(tx):
        def step(carry, _):
            grads = jax.grad(loss_fn)(carry[0], data)
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = {"experts": normal(2, 4, 3) / 2}
        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=1500)
        return loss_fn(params, data)

    rate = optax.cosine_decay_schedule(0.1, 1500)
    got = final_loss(kfac_lite.kfac(rate, loss_fn, example))
    assert float(got) == pytest.approx(float(final_loss(optax.adam(rate))), rel=1e-3)


def test_an_nnx_model_needs_no_keywords(nnx):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(6, 8, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(8, 4, rngs=rngs),
        )

    def loss_fn(model, batch):
        entropy = losses.softmax_cross_entropy_with_integer_labels
        return entropy(model(batch["x"]), batch["y"]).mean()

    model = build()
    tx = kfac_lite.kfac(3e-2, loss_fn, BATCH, example_params=model)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss_fn)(model, BATCH))

    for _ in range(20):
        step(model, optimizer)
    assert loss_fn(model, BATCH) < 0.7 * loss_fn(build(), BATCH)
    assert model.layers[2].rngs.count[...] == 21


def test_frozen_weights_still_need_full_params():
    model = eqx.nn.MLP(6, 4, 8, 1, key=jax.random.key(0))

    def loss_fn(model, batch):
        return losses.l2_loss(jax.vmap(model)(batch["x"])).mean()

    tx = kfac_lite.kfac(3e-2, loss_fn, BATCH, example_params=model)
    every = eqx.filter(model, eqx.is_array)
    assert toys.flat(tx.update(every, tx.init(every), every)[0]).all()
    some = eqx.tree_at(lambda m: m.layers[0].weight, every, None)
    with pytest.raises(ValueError, match=r"layers/0/weight.*full_params="):
        tx.update(some, tx.init(some), some)


def test_the_optimizer_can_be_a_static_argument():
    """Optimistix hashes it, and compares it with the last that it compiled."""
    tx = on(BATCH)
    step = eqx.filter_jit(lambda tx: tx.update(GRADS, tx.init(PARAMS), PARAMS)[0])
    assert hash(tx) == hash(tx)
    assert_close(step(tx), update(tx)[0], 1e-5)


@pytest.mark.parametrize("level", [1, 3])
def test_the_state_of_a_recommender_stays_within_its_budget(level):
    params = {"users": jnp.ones((4000, 24)), "items": jnp.ones((2800, 24))}

    def loss_fn(p, x):
        return losses.l2_loss((p["users"][x] * p["items"][x]).sum(1)).mean()

    tx = kfac_lite.kfac(1e-2, **toys.model_arguments(level, loss_fn, jnp.arange(8)))
    assert kfac_lite.tree.nbytes(jax.eval_shape(tx.init, params)) <= 16e6
