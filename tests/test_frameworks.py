"""The optimizer with Linen, NNX and Equinox, and in their checkpoints."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import toys
from flax.training import train_state
from toys import levels

import kfac_lite

PARAMS, BATCH = toys.make_params(), toys.make_batch()


def entropy(level, logits, batch):
    losses = toys.losses_at(level)
    return losses.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


@levels
def test_train_state_forwards_the_batch_and_replaces_fields(level):
    class State(kfac_lite.TrainState):
        seen: jax.Array

    tx = toys.optimizer(level)
    state = State.create(apply_fn=None, params=PARAMS, tx=tx, seen=0)

    @jax.jit
    def step(state):
        grads = jax.grad(toys.loss)(state.params, BATCH)
        return state.apply_gradients(grads=grads, batch=BATCH, seen=state.seen + 16)

    state = step(step(state))
    assert (state.step, state.seen, state.tx) == (2, 32, tx)
    toys.assert_close(state.params, toys.trained(level, 2)[0])
    assert kfac_lite.diagnostics(state).step == 2


@levels
def test_linens_own_train_state_needs_no_batch(level):
    tx = toys.optimizer(level)
    state = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    state = state.apply_gradients(grads=jax.grad(toys.loss)(PARAMS, BATCH))
    toys.assert_close(state.params, toys.trained(level, 1)[0])


@pytest.mark.parametrize("way", ["plain", "batch", "flax", "example_params", "masked"])
def test_fp8_layers_train_and_keep_their_scales(way):
    dense = functools.partial(nn.Dense, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    model = nn.Sequential([dense(8), jnp.tanh, dense(4)])
    start = jax.jit(model.init)(jax.random.key(0), BATCH["x"])

    def loss_fn(variables, batch):
        return entropy(3, model.apply(variables, batch["x"]), batch)

    whole = start if way in ("example_params", "masked") else None
    tx = kfac_lite.kfac(3e-2, loss_fn, BATCH, example_params=whole)
    if way == "masked":
        tx = optax.masked(tx, lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
        tx = optax.chain(
            tx, optax.freeze(jax.tree.map(lambda x: x.ndim == 1, start["params"]))
        )
    kind = train_state.TrainState if way == "flax" else kfac_lite.TrainState
    state = kind.create(apply_fn=None, params=start, tx=tx)
    extra = {} if way in ("plain", "flax") else {"batch": BATCH}

    @jax.jit
    def step(state):
        grads = jax.grad(loss_fn)(state.params, BATCH)
        return state.apply_gradients(grads=grads, **extra), grads

    for _ in range(20):
        state, grads = step(state)
    loss = jax.jit(loss_fn)
    assert loss(state.params, BATCH) < 0.8 * loss(start, BATCH)
    scales = nn.fp8_ops.OVERWRITE_WITH_GRADIENT
    toys.assert_same(state.params[scales], grads[scales])


@levels
def test_nnx_optimizer(level, nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(6, 8, rngs=rngs),
        nnx.LayerNorm(8, rngs=rngs),
        jnp.tanh,
        nnx.Linear(8, 4, rngs=rngs),
    )
    graph, start = nnx.split(nnx.clone(model))

    def loss_fn(params, batch):
        return entropy(level, nnx.merge(graph, params)(batch["x"]), batch)

    tx = kfac_lite.kfac(3e-2, **toys.model_arguments(level, loss_fn))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: entropy(level, model(BATCH["x"]), BATCH))(model)
        optimizer.update(model, grads, batch=BATCH)

    for _ in range(10):
        step(model, optimizer)
    assert loss_fn(nnx.state(model), BATCH) < 0.8 * loss_fn(start, BATCH)
    toys.assert_close(nnx.state(model), toys.train(tx, 10, start, loss_fn=loss_fn)[0])
    assert "layers/0/kernel" in kfac_lite.diagnostics(optimizer).blocks


@levels
def test_equinox(level):
    model = eqx.nn.MLP(6, 4, 8, 1, key=jax.random.key(0))
    start, static = eqx.partition(model, eqx.is_array)

    def loss_fn(params, batch):
        return entropy(level, jax.vmap(eqx.combine(params, static))(batch["x"]), batch)

    tx = kfac_lite.kfac(3e-2, **toys.model_arguments(level, loss_fn))
    params, _ = toys.train(tx, 15, start, loss_fn=loss_fn)
    assert loss_fn(params, BATCH) < 0.9 * loss_fn(start, BATCH)


def test_orbax_keeps_parameters_apart_whose_paths_join_alike(tmp_path):
    params = {"a.b": toys.normal(3, 2), "a": {"b": toys.normal(3, 2, seed=1)}}
    params |= {"c/d": toys.normal(4), "c": {"d": toys.normal(4, seed=1)}}
    tx = kfac_lite.kfac(1e-2)
    _, (state, *_) = tx.update(params, tx.init(params))
    ours = state.estimates, state.second_moment
    assert len(state.estimates.factors) == len(state.second_moment) == 2
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", ours)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", optax.tree.zeros_like(ours))
    toys.assert_same(restored, ours)


def test_a_newer_format_is_refused_and_never_trained_on():
    tx = kfac_lite.kfac(1e-2)
    ours, *rest = tx.init(PARAMS)
    state = ours._replace(format_version=ours.format_version + 1), *rest
    with pytest.raises(ValueError, match="Upgrade kfac_lite"):
        tx.update(PARAMS, state)
    assert not toys.flat(jax.jit(tx.update)(PARAMS, state)[0]).any()


def test_a_state_made_with_other_options_is_refused():
    state = toys.optimizer(3, max_factor_size=4).init(PARAMS)
    with pytest.raises(ValueError, match=r"does not fit.*head"):
        toys.train(toys.optimizer(3), state=state)
