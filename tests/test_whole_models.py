"""NNX and Equinox models, given whole, with their own losses."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from jax.sharding import AxisType

import kfac_lite

BATCH = toys.make_batch()


def entropy(logits, batch):
    each = kfac_lite.losses.softmax_cross_entropy_with_integer_labels(
        logits, batch["y"]
    )
    return each.mean()


def model_loss(model, batch):
    return entropy(model(batch["x"]), batch)


def make_model(nnx, **annotations):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            return x + self.dropout(jnp.tanh(self.linear(x)))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.stem = nnx.Linear(6, 8, kernel_metadata=annotations, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)
            self.blocks = nnx.vmap(Block)(rngs.split(2))
            self.head = nnx.Linear(8, 4, rngs=rngs)

        def __call__(self, x):
            step = nnx.remat(lambda x, block: block(x))
            scan = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.head(scan(self.norm(self.stem(x)), self.blocks))

    return Model(nnx.Rngs(0))


def make_step(nnx, wrt):
    def step(model, optimizer, batch):
        grads = nnx.grad(model_loss, argnums=nnx.DiffState(0, wrt))(model, batch)
        optimizer.update(model, grads, batch=batch, full_params=model)

    return nnx.jit(step)


@pytest.mark.parametrize("kind", ["Param", "LoRAParam"])
def test_an_nnx_model_trains_and_its_other_state_is_left_alone(nnx, kind):
    wrt, model, twin = getattr(nnx, kind), make_model(nnx), make_model(nnx)
    loss = nnx.jit(model_loss)
    start = loss(nnx.clone(model), BATCH)
    tx = kfac_lite.kfac(3e-2, model_loss, BATCH, example_params=model)
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    step = make_step(nnx, wrt)
    step(model, optimizer, BATCH)
    loss(twin, BATCH)
    untrained = nnx.All(nnx.Not(wrt), nnx.Not(nnx.RngKey))
    toys.assert_close(nnx.state(model, untrained), nnx.state(twin, untrained), 1e-6)
    for _ in range(30):
        step(model, optimizer, BATCH)
    assert loss(nnx.clone(model), BATCH) < 0.8 * start

    own = nnx.state(model, wrt)
    described = kfac_lite.describe(model_loss, own, BATCH, example_params=model)
    assert not described.reasons
    assert described.state_nbytes == kfac_lite.tree.nbytes(optimizer.opt_state)
    assert set(kfac_lite.diagnostics(optimizer).blocks) <= set(described.blocks)
    if kind == "Param":
        assert kfac_lite.describe(model_loss, model, BATCH).blocks == described.blocks


def test_frozen_weights_are_arguments_of_the_program(nnx):
    model = make_model(nnx)
    tx = kfac_lite.kfac(3e-2, model_loss, BATCH, example_params=model)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
    graph, state = nnx.split((model, optimizer))

    def step(state, batch):
        make_step(nnx, nnx.LoRAParam)(*nnx.merge(graph, state, copy=True), batch)

    constants = jax.make_jaxpr(step)(state, BATCH).consts
    assert not {np.shape(x) for x in constants} & {(6, 8), (2, 8, 8), (8, 4)}


def test_an_nnx_model_with_sharding_annotations_under_inject_hyperparams(nnx):
    with jax.set_mesh(jax.make_mesh((8,), ("model",), (AxisType.Auto,))):
        model = make_model(nnx, out_sharding=(None, "model"))
        factory = optax.inject_hyperparams(
            kfac_lite.kfac, ("loss_fn", "example_params")
        )
        tx = factory(3e-2, model_loss, BATCH, example_params=model)
        optimizer, before = (
            nnx.Optimizer(model, tx, wrt=nnx.Param),
            model.stem.kernel[...],
        )
        make_step(nnx, nnx.Param)(model, optimizer, BATCH)
    assert (model.stem.kernel[...] != before).all()
    assert model.stem.kernel[...].sharding.shard_shape((6, 8)) == (6, 1)


def test_the_curvature_of_a_model_is_that_of_its_parameters(nnx):
    model = make_model(nnx)
    model.eval()
    graph, own, rest = nnx.split(model, nnx.LoRAParam, ...)

    def merged(own, batch):
        return model_loss(nnx.merge(graph, own, rest, copy=True), batch)

    own = jax.tree.map(lambda x: toys.normal(*x.shape), own)
    got = kfac_lite.estimate_curvature(model_loss, own, BATCH, example_params=model)
    want = kfac_lite.estimate_curvature(merged, own, BATCH)
    toys.assert_close(got.multiply(own), want.multiply(own))
    diagonal = kfac_lite.estimate_curvature(model_loss, model, BATCH).diagonal()
    assert jax.tree.structure(diagonal) == jax.tree.structure(
        nnx.state(model, nnx.Param)
    )


def test_a_table_that_two_nnx_layers_share_stays_one_parameter(nnx):
    class Tied(nnx.Module):
        def __init__(self):
            self.a = nnx.Linear(6, 6, rngs=nnx.Rngs(0))
            self.b = nnx.Linear(6, 6, rngs=nnx.Rngs(1))
            self.b.kernel = self.a.kernel

        def __call__(self, x):
            return self.b(jnp.tanh(self.a(x)))

    model = Tied()
    start = model_loss(model, BATCH)
    tx = kfac_lite.kfac(3e-2, model_loss, BATCH, example_params=model)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(
            model, nnx.grad(model_loss)(model, BATCH), batch=BATCH, full_params=model
        )
    assert model_loss(model, BATCH) < start


def test_each_nnx_mistake_gets_the_whole_fix(nnx):
    model = make_model(nnx)
    graph, both = nnx.graphdef(model), r"(?s)example_params=model.*full_params=model"

    def build(loss_fn=model_loss, wrt=nnx.Param, **options):
        return nnx.Optimizer(
            model, kfac_lite.kfac(1e-2, loss_fn, BATCH, **options), wrt=wrt
        )

    for loss_fn in (
        model_loss,
        lambda p, batch: model_loss(nnx.merge(graph, p), batch),
    ):
        with pytest.raises(TypeError, match=both):
            build(loss_fn)
    with pytest.raises(TypeError, match=r"wrt=nnx\.Param.*" + both[4:]):
        build(wrt=...)
    optimizer, grads = build(example_params=model), nnx.state(model, nnx.Param)
    with pytest.raises(TypeError, match="full_params=model"):
        optimizer.update(model, grads, batch=BATCH, full_params=nnx.state(model))


class Network(eqx.Module):
    body: eqx.nn.MLP
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.body = eqx.nn.MLP(6, 8, 8, 1, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(8, "examples", mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(8, 4, key=jax.random.key(1))

    def __call__(self, x, state, key):
        x, state = self.norm(self.body(x), state)
        return self.head(self.dropout(x, key=key)), state


def network_loss(model, batch):
    keys = jax.random.split(jax.random.key(0), 16)
    call = jax.vmap(model, (0, None, 0), (0, None), axis_name="examples")
    logits, state = call(batch["x"], batch["state"], keys)
    return entropy(logits, batch), state


def test_an_equinox_model_with_frozen_parts_and_state():
    model, state = eqx.nn.make_with_state(Network)()
    frozen = model.body.layers[0].weight
    trained = jax.tree.map(eqx.is_inexact_array, model)
    trained = eqx.tree_at(lambda m: m.body.layers[0].weight, trained, False)
    example = BATCH | {"state": state}
    tx = kfac_lite.kfac(3e-2, network_loss, example, has_aux=True, example_params=model)
    described = kfac_lite.describe(network_loss, model, example, has_aux=True)
    assert described.blocks["head/weight"] == "dense"

    @eqx.filter_jit
    def step(model, state, opt_state):
        own, rest = eqx.partition(model, trained)
        (loss, state), grads = jax.value_and_grad(
            lambda own: network_loss(eqx.combine(own, rest), BATCH | {"state": state}),
            has_aux=True,
        )(own)
        batch = BATCH | {"state": state}
        updates, opt_state = tx.update(
            grads, opt_state, own, batch=batch, full_params=model
        )
        return eqx.apply_updates(model, updates), state, opt_state, loss

    carry, history = (model, state, tx.init(eqx.filter(model, trained))), []
    for _ in range(20):
        *carry, loss = step(*carry)
        history.append(loss)
    assert history[-1] < 0.7 * history[0]
    toys.assert_same(carry[0].body.layers[0].weight, frozen)

    with pytest.raises(TypeError, match=r"(?s)example_params=model.*full_params=model"):
        kfac_lite.kfac(3e-2, network_loss, example, has_aux=True).init(
            eqx.filter(model, trained)
        )
