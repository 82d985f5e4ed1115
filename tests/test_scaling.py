"""Memory, arithmetic and traffic, counted in the state and in the compiled program."""

import functools
import itertools
import math
import re

import arrangements
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import toys
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_distribution import collective_floats, unconditional
from toys import normal

import kfac_lite
from kfac_lite import losses, tree
from kfac_lite._kfac import budget


def shapes(**sizes):
    return {k: jax.ShapeDtypeStruct(x, jnp.float32) for k, x in sizes.items()}


def transformer(layers, width, hidden, rank=None):
    """Returns the parameters, those that are trained, and a loss with their shapes."""
    sides = dict.fromkeys("qkvo", (width, width))
    sides |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    params = shapes(table=(32_000, width), head=(width, 32_000))
    params |= shapes(**{k: (layers, *x) for k, x in sides.items()})
    adapters = {}
    for name, (m, n) in sides.items() if rank else ():
        adapters |= shapes(
            **{f"{name}_a": (layers, m, rank), f"{name}_b": (layers, rank, n)}
        )

    def loss_fn(p, tokens):
        def block(x, p):
            def f(x, k):
                return x @ p[k] + (x @ p[f"{k}_a"] @ p[f"{k}_b"] if rank else 0)

            x += f(f(x, "q") * f(x, "k") * f(x, "v"), "o")
            return x + f(f(x, "gate") * f(x, "up"), "down"), None

        stacked = {k: x for k, x in p.items() if x.ndim == 3}
        z = jax.lax.scan(block, p["table"][tokens], stacked)[0] @ p["head"]
        return losses.softmax_cross_entropy_with_integer_labels(z, tokens).mean()

    return params | adapters, adapters or params, loss_fn, jnp.zeros((2, 4), int)


def convolutions(*widths):
    sizes = {
        f"{i}": (n, m, 3, 3) for i, (m, n) in enumerate(itertools.pairwise(widths))
    }

    def loss_fn(p, x):
        for kernel in p.values():
            x = jnp.tanh(jax.lax.conv(x, kernel, (1, 1), "SAME"))
        return losses.l2_loss(x).mean()

    return shapes(**sizes), shapes(**sizes), loss_fn, jnp.zeros((2, widths[0], 4, 4))


MODELS = {
    "convolutions": (convolutions(3, 64, 128, 256, 256, 512), 6),
    "small transformer": (transformer(6, 512, 1408), 6),
    "1B": (transformer(20, 2048, 5632), 3),
    "deep 1B": (transformer(80, 1024, 2816), 3),
    "8B": (transformer(32, 4096, 14336), 3),
    "8B with LoRA": (transformer(32, 4096, 14336, rank=16), 6),
    "small LoRA": (transformer(2, 384, 1536, rank=4), 6),
}


@pytest.mark.parametrize(
    ("name", "swap"),
    [(name, False) for name in MODELS] + [(name, True) for name in list(MODELS)[:-1]],
)
def test_the_state_fits_its_budget_and_describe_counts_it(name, swap):
    (params, trained, loss_fn, batch), limit = MODELS[name]
    model = (None, None) if swap else (loss_fn, batch)
    tx = kfac_lite.kfac(1e-2, *model, example_params=params)
    size = tree.nbytes(jax.eval_shape(tx.init, trained))
    assert 1.02 * tree.nbytes(trained) < size <= max(limit * tree.nbytes(trained), 16e6)
    found = kfac_lite.describe(model[0], trained, model[1], example_params=params)
    assert found.state_nbytes == size
    rows = [re.findall(r" ([\d,]+)(?:  [a-z].*)?$", x) for x in str(found).splitlines()]
    assert 0 < size - sum(int(x[0].replace(",", "")) for x in rows if x) < 20_000


def test_an_8b_model_lowers_from_shapes():
    for name in ("8B", "8B with LoRA"):
        params, trained, loss_fn, batch = MODELS[name][0]
        tx = kfac_lite.kfac(1e-2, loss_fn, batch, example_params=params)
        state = jax.eval_shape(tx.init, trained)
        traced = jax.jit(tx.update).trace(
            trained, state, trained, batch=batch, full_params=params
        )
        assert tree.nbytes(traced.lower().out_info[1]) == tree.nbytes(state)


@pytest.mark.parametrize("options", [{"step_rule": "polar"}, {"inverse": "ekfac"}])
def test_only_the_default_splits_factors(options):
    params, _, loss_fn, batch = MODELS["convolutions"][0]
    assert "blocks of" in str(kfac_lite.describe(loss_fn, params, batch))
    assert "A 2304x2304" in str(kfac_lite.describe(loss_fn, params, batch, **options))


@pytest.mark.parametrize("name", ["convolutions", "small transformer", "1B"])
def test_a_limit_on_the_factors_never_takes_more_memory_than_none(name):
    params, _, loss_fn, batch = MODELS[name][0]
    sizes = [
        kfac_lite.describe(loss_fn, params, batch, max_factor_size=x).state_nbytes
        for x in (None, 8192, 2048, 600, 64)
    ]
    assert max(sizes) == sizes[0] > sizes[-1]


def test_a_small_model_keeps_its_factors_whole():
    params, _, loss_fn, batch = convolutions(3, 128, 16, 16)
    assert "A 1152x1152" in str(kfac_lite.describe(loss_fn, params, batch))


def test_a_split_factor_is_the_block_diagonal_of_the_whole(monkeypatch):
    own = {"w": normal(90, 9), "b": normal(9), "v": normal(9, 2)}
    x = normal(200, 90) + 1

    def loss_fn(p, x):
        return losses.l2_loss(jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]).mean()

    def step(state=None, whole=False, **options):
        monkeypatch.setattr(budget, "_LEAST_BYTES", 2**30 if whole else 40_000)
        tx = kfac_lite.scale_by_kfac(loss_fn, x, estimator="per_class", **options)
        state = (
            tx.init(own) if state is None else kfac_lite.restore(tx.init(own), state)
        )
        return state, *tx.update(own, state, own, batch=x)

    _, updates, split = step()
    _, _, unsplit = step(whole=True)
    blocks = split.estimates.factors["w"]["A"][0]
    pieces, width, _ = blocks.shape
    rows = np.pad(np.hstack([x, np.ones((200, 1))]), [(0, 0), (0, pieces * width - 91)])
    kept = scipy.linalg.block_diag(*np.ones(blocks.shape)) * (rows.T @ rows / 200)
    assert pieces > 1
    toys.assert_close(scipy.linalg.block_diag(*blocks), kept)
    # A checkpoint's whole factor is cut into the same blocks.
    restored = step(serialization.to_state_dict(unsplit))[0]
    toys.assert_close(restored.estimates.factors, split.estimates.factors)

    # The whole rule takes the same step if its factor has zeros between the blocks.
    masked = {"A": kept[None, :90, :90], "A_bias": kept[None, 90, :91]}
    stored = serialization.to_state_dict(unsplit)
    stored["estimates"]["factors"]["w"] |= masked
    stored["cache"]["layout"] = np.int32(0)
    options = {"whole": True, "ema_decay": 1.0}
    stored["estimates"]["weights"] = np.full_like(stored["estimates"]["weights"], 1e12)
    fresh = serialization.to_state_dict(step(**options)[0])
    stored |= {
        name: fresh[name] for name in fresh if name not in ("estimates", "cache")
    }
    toys.assert_close(step(stored, **options)[1], updates, 1e-3)


WIDTH, LAYERS = 64, 8


def stack_params(scanned):
    def layers(*shape):
        x = np.asarray(normal(LAYERS, *shape)) / math.sqrt(shape[0])
        return jax.device_put(x if scanned else list(x))

    return {
        "up": layers(WIDTH, 2 * WIDTH),
        "bias": layers(2 * WIDTH),
        "down": layers(2 * WIDTH, WIDTH),
        "head": normal(WIDTH, 8),
    }


def stack_loss(p, x):
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    p = jax.sharding.reshard(p, P()) if explicit else p

    def block(x, layer):
        up, bias, down = layer
        return x + jnp.tanh(x @ up + bias) @ down, None

    layers = p["up"], p["bias"], p["down"]
    if isinstance(p["up"], list):
        x = functools.reduce(lambda x, layer: block(x, layer)[0], zip(*layers), x)
    else:
        x = jax.lax.scan(block, x, layers)[0]
    return losses.l2_loss(x @ p["head"]).mean()


def flops(text):
    """Counts the multiplications in the matrix products outside branches."""
    body, total = unconditional(text), 0
    sizes = dict(re.findall(r"(%[\w.-]+) = \w+\[([\d,]*)\]", text))
    pattern = r"= \w+\[([\d,]*)\]\S* dot\((%[\w.-]+),.*?lhs_contracting_dims={(\d)"
    for result, left, axis in re.findall(pattern, body):
        inner = int(sizes[left].split(",")[int(axis)])
        total += inner * math.prod(map(int, result.split(",")))
    return total


def update_of(scanned, **options):
    x, params = normal(32, WIDTH), stack_params(scanned)
    tx = kfac_lite.kfac(1e-2, stack_loss, x, estimator="empirical", **options)

    def update(grads, state, params, x):
        return tx.update(grads, state, params, batch=x)

    return tx, update, jax.jit(jax.grad(stack_loss))(params, x), params, x


@functools.cache
def on_one_device(scanned):
    tx, update, grads, params, x = update_of(scanned)
    arguments = grads, tx.init(params), params, x
    program = jax.jit(update).lower(*arguments).compile()
    updates, state = program(*arguments)
    return updates, state, flops(program.as_text())


def check_shared(program, updates, scanned):
    want, _, work = on_one_device(scanned)
    toys.assert_close(updates, want, 2e-3)
    text = program.as_text()
    assert 0 < flops(text) < 1.3 * work / 8
    assert collective_floats(unconditional(text)) < 2 * toys.flat(want).size


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_fsdp_divides_the_state_and_the_work(kind, scanned):
    tx, update, grads, params, x = update_of(scanned)
    mesh = arrangements.make_mesh(AxisType[kind])
    specs = {k: P(*[None] * (scanned and k != "head"), "data") for k in params}
    specs = jax.tree.broadcast(specs, params)
    grads, params = arrangements.put((grads, params), mesh, (specs, specs))
    with jax.set_mesh(mesh):
        start = (jax.jit(tx.init) if scanned else tx.init)(params)
        arguments = grads, start, params, arrangements.put(x, mesh, P("data"))
        program = jax.jit(update).lower(*arguments).compile()
        updates, state = program(*arguments)
    check_shared(program, updates, scanned)
    for new, old in zip(
        jax.tree.leaves((updates, state)), jax.tree.leaves((grads, start))
    ):
        assert new.sharding.is_equivalent_to(old.sharding, new.ndim)
    own = [x.addressable_shards[0].data for x in jax.tree.leaves(state)]
    assert tree.nbytes(own) < 1.3 * tree.nbytes(state) / 8
    if not scanned:  # The loss itself gathers a scanned stack.
        sizes = re.findall(r"= f32\[(\d+),(\d+),(\d+)\]", program.as_text())
        assert not [
            x for x in sizes if int(x[0]) >= LAYERS and min(map(int, x[1:])) >= WIDTH
        ]

    # The checkpoint opens on another number of devices.
    small = arrangements.put(params, arrangements.make_mesh(devices=2), specs)
    restored = kfac_lite.restore(tx.init(small), serialization.to_state_dict(state))
    toys.assert_same(restored, state)
    assert {len(x.devices()) for x in jax.tree.leaves(restored[0])} == {2}


@pytest.mark.parametrize("way", ["Auto", "Explicit", "shard_map"])
def test_replicas_share_the_work(way):
    mapped = way == "shard_map"
    tx, update, grads, params, x = update_of(
        False, axis_name="data" if mapped else None
    )
    mesh = arrangements.make_mesh(AxisType["Auto" if mapped else way])
    if mapped:
        specs = P(), P(), P(), P("data")
        update = jax.shard_map(update, mesh=mesh, in_specs=specs, out_specs=P())
    arguments = arrangements.put((grads, tx.init(params), params), mesh, P())
    arguments += (arrangements.put(x, mesh, P("data")),)
    with jax.set_mesh(mesh):
        step = jax.jit(update, out_shardings=NamedSharding(mesh, P()))
        program = step.lower(*arguments).compile()
        updates, _ = program(*arguments)
    check_shared(program, updates, False)


@pytest.mark.parametrize("level", [1, 3, "adaptive"])
def test_a_sharded_state_serves_replicated_parameters(level):
    """This is ZeRO-1."""
    mesh = arrangements.make_mesh(AxisType.Explicit)
    tx = arrangements.optimizer(level, arrangements.explicit_loss)
    params = arrangements.put(toys.make_params(), mesh, arrangements.REPLICATED)
    with jax.set_mesh(mesh):
        start = tx.init(arrangements.put(params, mesh, arrangements.FSDP))
        step = jax.jit(toys.make_step(tx, arrangements.explicit_loss(2)))
        place = functools.partial(arrangements.put, mesh=mesh, specs=P("data"))
        params, state = arrangements.run(step, params, start, place)
    toys.assert_close(params, arrangements.on_one_device(level))
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(params))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, start)


@pytest.mark.parametrize("name", ["kfac", "adaptive_kfac", "gauss_newton"])
def test_init_takes_a_sharding_that_the_loss_cannot(name):
    def loss_fn(p, x):
        return losses.l2_loss(jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]).mean()

    own, x = {"w": normal(8, 16), "b": normal(16), "v": normal(16, 8)}, normal(16, 8)
    tx = getattr(kfac_lite, name)(*[1e-2] * (name == "kfac"), loss_fn, x)

    @jax.jit
    def step(params, state, x):
        return tx.update(jax.grad(loss_fn)(params, x), state, params, batch=x)

    want, _ = step(own, tx.init(own), x)
    with jax.set_mesh(arrangements.make_mesh(AxisType.Explicit)):
        start = tx.init(jax.device_put(own, P("data")))
        found, state = step(
            jax.device_put(own, P()), start, jax.device_put(x, P("data"))
        )
    toys.assert_close(found, want, 2e-2)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, start)


def test_layers_that_narrow_by_different_amounts_share_a_stack():
    params = shapes(a=(32, 28), b=(28, 24), c=(24, 20), head=(20, 3))

    def loss_fn(p, x):
        return losses.l2_loss(
            functools.reduce(lambda x, w: jnp.tanh(x @ w), p.values(), x)
        ).sum()

    state = jax.eval_shape(
        kfac_lite.kfac(1e-2, loss_fn, jnp.ones((2, 32))).init, params
    )
    assert [len(x["A"]) for x in state[0].cache.inverses.values()] == [3, 1]
