"""Layers in many spellings, against dense Hessians and factors built by hand."""

import functools
import inspect
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from toys import assert_close, dense_ggn, dense_hessian, normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._blocks import dense as dense_block
from kfac_lite._tracing import convolution

pytestmark = pytest.mark.usefixtures("float64")


def exact(loss_fn, params, batch, **options):
    return kfac_lite.estimate_curvature(loss_fn, params, batch, "exact", **options)


def assert_is_hessian(layer, params, x, kind):
    """For one linear layer under squared error, K-FAC is exact."""

    def loss_fn(params, x):
        return losses.l2_loss(layer(params, x)).mean()

    assert set(kfac_lite.describe(loss_fn, params, x).blocks.values()) == {kind}
    want = dense_hessian(lambda p: loss_fn(p, x), params)
    assert_close(exact(loss_fn, params, x).to_dense(), want, 1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_any_dot_general_is_a_dense_layer(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers([0, 1, 1, 0], [2, 3, 3, 3])
    stack, rows, inputs, outputs = (
        list(letters[:n]) for letters, n in zip(["s", "ab", "ij", "op"], counts)
    )
    sizes = {axis: int(rng.integers(2, 4)) for axis in "sabijop"}
    x_axes = list(rng.permutation(stack + rows + inputs))
    w_axes = list(rng.permutation(stack + inputs + outputs))
    x, w = (normal(*(sizes[a] for a in axes), seed=seed) for axes in (x_axes, w_axes))
    order = [x_axes, w_axes][:: 1 if seed % 2 else -1]
    numbers = [[[axes.index(a) for a in p] for axes in order] for p in (inputs, stack)]
    gains = 1 + jnp.abs(normal(*(sizes[a] for a in outputs), seed=seed))

    def layer(w, x):
        y = lax.dot_general(*[x, w][:: 1 if seed % 2 else -1], numbers)
        axes = stack + [a for axes in order for a in axes if a in rows + outputs]
        return y.transpose([axes.index(a) for a in stack + rows + outputs]) * gains

    assert_is_hessian(layer, w, x, "dense")


def random_convolution(seed, groups):
    rng = np.random.default_rng(seed)
    spatial = "XYZ"[: 1 + seed % 3]

    def each(low, high):
        return [int(n) for n in rng.integers(low, high, len(spatial))]

    def array(spec, sizes):
        return normal(*(sizes[axis] for axis in spec), seed=seed)

    specs = ["".join(rng.permutation(list(s + spatial))) for s in ("NC", "IO", "NC")]
    inputs = int(rng.integers(1, 3))
    x = array(specs[0], {"N": 2, "C": groups * inputs, **dict.fromkeys(spatial, 3)})
    w = array(
        specs[1], {"I": inputs, "O": 2 * groups, **dict(zip(spatial, each(1, 3)))}
    )
    options = {
        "window_strides": each(1, 3) if len(spatial) < 3 else [2] * 3,
        "padding": list(zip(each(0, 2), each(0, 2))),
        "lhs_dilation": each(1, 3),
        "rhs_dilation": each(1, 3),
        "dimension_numbers": tuple(specs),
        "feature_group_count": groups,
    }
    return lambda w, x: lax.conv_general_dilated(x, w, **options), w, x


@pytest.mark.parametrize("seed", range(9))
def test_any_convolution_is_a_conv_layer(seed):
    assert_is_hessian(*random_convolution(seed, groups=1 + seed % 2), "conv")


@pytest.mark.parametrize("seed", range(9))
def test_a_convolution_spelled_as_a_product_is_the_same(seed):
    layer, w, x = random_convolution(seed, groups=1 + seed % 3)
    (eqn,) = jax.make_jaxpr(layer)(w, x).eqns
    product = jax.jit(lambda x, w: convolution.as_product(eqn, x, w))(x, w)
    np.testing.assert_allclose(product, layer(w, x), atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_a_convolution_with_channels_last_has_the_same_value_and_gradients(seed):
    layer, w, x = random_convolution(seed, groups=1 + seed % 2)
    (eqn,) = jax.make_jaxpr(layer)(w, x).eqns

    @functools.partial(jax.jit, static_argnums=0)
    def results(layer):
        def loss(w, x):
            return jnp.sin(layer(w, x)).sum()

        return layer(w, x), [jax.grad(loss, n)(w, x) for n in (0, 1, (0, 1))]

    got = results(lambda w, x: convolution.channels_last(eqn, x, w))
    assert_close(got, results(layer), 1e-12)


def test_patches_taken_in_chunks_give_the_same_factors(monkeypatch):
    monkeypatch.setattr(dense_block, "ENTRIES_AT_ONCE", 20)
    assert_is_hessian(*random_convolution(1, groups=2), "conv")


TOKENS = np.array([[0, 2, 2], [4, 2, 0]])
MODULES = {
    "dense": (nn.Dense(3), (5, 4), "dense"),
    "dense_general": (nn.DenseGeneral((2, 3), axis=(1, 2)), (5, 2, 2), "dense"),
    "einsum": (nn.Einsum((3, 4), "btd,od->bto"), (2, 3, 4), "dense"),
    "depthwise": (nn.Conv(4, (3,), feature_group_count=4), (2, 5, 4), "conv"),
    "transposed": (nn.ConvTranspose(2, (3,), strides=(2,)), (2, 4, 3), "conv"),
    "circular": (nn.Conv(2, (2, 2), padding="CIRCULAR"), (2, 3, 3, 2), "conv"),
    "embedding": (nn.Embed(5, 3), None, "embedding"),
    "norm": (nn.RMSNorm(), (3, 2, 4), "scale_and_shift"),
    "group_norm": (nn.GroupNorm(2, use_bias=False), (3, 2, 4), "scale_and_shift"),
}


@pytest.mark.parametrize("name", MODULES)
def test_linen_layers(name):
    module, shape, kind = MODULES[name]
    x = normal(*shape) if shape else TOKENS
    params = jax.tree.map(
        lambda x: normal(*x.shape), jax.eval_shape(module.init, jax.random.key(0), x)
    )
    assert_is_hessian(module.apply, params, x, kind)


def test_equinox_layers_under_vmap():
    def layer(module, x):
        return jax.vmap(module)(x)

    key = jax.random.key(0)
    assert_is_hessian(layer, eqx.nn.Linear(4, 3, key=key), normal(5, 4), "dense")
    conv = eqx.nn.Conv1d(2, 3, 2, key=key)
    assert_is_hessian(layer, conv, normal(3, 2, 4), "conv")


def by_hand(forward, likelihood, params):
    """Returns each kernel's A ⊗ G, from a model that calls `dense(name, inputs)`."""
    rows = {name: [] for name in params}

    def record(name, a):
        rows[name].append(a)
        return a @ params[name]

    z = forward(record)

    def perturbed(shifts):
        left = {name: iter(each) for name, each in shifts.items()}
        return forward(lambda name, a: a @ params[name] + next(left[name])).ravel()

    zeros = {n: [jnp.zeros_like(a @ params[n]) for a in rows[n]] for n in params}
    jacobians = jax.jit(jax.jacobian(perturbed))(zeros)
    hessian, blocks = dense_hessian(likelihood, z), {}
    for name, kernel in params.items():
        a = np.concatenate([np.reshape(a, (-1, len(kernel))) for a in rows[name]])
        parts = [np.reshape(j, (z.size, -1, kernel.shape[1])) for j in jacobians[name]]
        j = np.concatenate(parts, 1)
        blocks[name] = a.T @ a / len(a), np.einsum("zri,zy,yrj->ij", j, hessian, j)
    return blocks


@jax.custom_jvp
def squash(x):
    return jnp.tanh(x)


squash.defjvp(lambda x, t: (jnp.tanh(x[0]), t[0] * (1 - jnp.tanh(x[0]) ** 2)))


def recur(cell, xs):
    h = jnp.zeros_like(xs[0])
    for x in xs:
        h = cell(h, x)
    return h


def recur_by_scan(cell, xs):
    return lax.scan(lambda h, x: (cell(h, x), None), jnp.zeros_like(xs[0]), xs)[0]


def in_cond(cell):
    return lambda h, x: lax.cond(x.sum() < 1e9, cell, lambda h, x: h, h, x)


SPELLINGS = {
    "loop": recur,
    "scan": recur_by_scan,
    "jit": lambda cell, xs: recur(jax.jit(cell), xs),
    "remat_in_scan": lambda cell, xs: recur_by_scan(jax.checkpoint(cell), xs),
    "cond_in_scan": lambda cell, xs: recur_by_scan(in_cond(cell), xs),
}
LABELS, WEIGHTS = np.array([0, 1, 1, 0]), np.array([1.0, 0.0, 3.0, 0.5])


def weighted_entropy(z):
    each = losses.softmax_cross_entropy_with_integer_labels(z, LABELS)
    return jnp.sum(each * WEIGHTS) / WEIGHTS.sum()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_recurrent_weight_pools_its_rows(spelling):
    params, xs = {"cell": normal(3, 3), "head": normal(3, 2)}, normal(3, 4, 3)

    def forward(dense, run=recur):
        return dense("head", run(lambda h, x: squash(dense("cell", h) + x), xs))

    def loss_fn(params, batch):
        z = forward(lambda name, a: a @ params[name], SPELLINGS[spelling])
        penalty = 0.1 * jnp.sum(params["cell"] ** 2)
        return weighted_entropy(z) + penalty, {"logits": z}

    v = jax.tree.map(lambda x: normal(*x.shape, seed=1), params)
    got = exact(loss_fn, params, (), has_aux=True).multiply(v)
    for name, (a, g) in by_hand(forward, weighted_entropy, params).items():
        assert_close(got[name], a @ v[name] @ g, 1e-9)


def test_layers_stacked_under_scan_get_a_block_each():
    stack, x = normal(3, 2, 2), normal(4, 2)

    def loss_fn(stack, x):
        return weighted_entropy(
            lax.scan(lambda h, w: (jnp.tanh(h @ w), 0), x, stack)[0]
        )

    def forward(dense):
        h = x
        for i in range(3):
            h = jnp.tanh(dense(i, h))
        return h

    v = normal(3, 2, 2, seed=1)
    blocks = by_hand(forward, weighted_entropy, dict(enumerate(stack)))
    want = [a @ v[i] @ g for i, (a, g) in blocks.items()]
    assert_close(exact(loss_fn, stack, x).multiply(v), want, 1e-9)


def test_with_one_example_each_block_is_the_gauss_newton_block():
    params, x = [normal(3, 4), normal(4, 2)], normal(1, 3)

    def predict(params):
        return jnp.tanh(x @ params[0]) @ params[1]

    def two_heads(z):
        return losses.sigmoid_binary_cross_entropy(z, jnp.ones((1, 2))).sum() + (
            3 * losses.squared_error(z[:, 0]).sum()
        )

    block = np.repeat([0, 1], [12, 8])
    want = dense_ggn(predict, two_heads, params) * (block[:, None] == block)
    got = exact(lambda p, _: two_heads(predict(p)), params, ()).to_dense()
    assert_close(got, want, 1e-9)


@jax.custom_vjp
def opaque(x, w):
    return x @ w


opaque.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))

FALLBACKS = {
    "custom derivative": lambda w, x: opaque(x, w),
    "by a parameter": lambda w, x: x @ (w @ w),
    "passes through `exp`": lambda w, x: x @ jnp.exp(w),
    "tied": lambda w, x: x @ w + x[:, :1] * w[x.argmax(1)],
    "reaches no loss": lambda w, x: x,
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_cannot_be_proved_falls_back_with_one_warning(reason):
    def loss_fn(params, x):
        return losses.l2_loss(FALLBACKS[reason](params["w"], x)).mean()

    params, x = {"w": normal(3, 3)}, normal(5, 3)
    found = kfac_lite.describe(loss_fn, params, x)
    assert found.blocks == {"w": "tnt"}
    assert reason in found.reasons["w"]
    with pytest.warns(UserWarning, match=f"'w' .*{reason}") as caught:
        kfac_lite.kfac(1e-2, loss_fn, x).init(params)
    assert len(caught) == 1


def test_a_fallback_has_the_gauss_newton_scale():
    w, x = normal(3, 3), normal(5, 3)

    def loss_fn(w, x):
        return losses.l2_loss(opaque(x, w)).mean()

    want = dense_hessian(lambda w: jnp.mean((x @ w) ** 2) / 2, w)
    assert_close(exact(loss_fn, w, x).to_dense(), want, 1e-9)


def test_describe_works_on_shapes_and_counts_bytes():
    def loss_fn(p, x):
        return losses.l2_loss(x @ p["layer"]["w"] + p["layer"]["b"]).mean()

    def shape(*dims):
        return jax.ShapeDtypeStruct(dims, jnp.float32)

    params = {"layer": {"w": shape(20_000, 8), "b": shape(8)}}
    found = kfac_lite.describe(loss_fn, params, shape(4, 20_000), step_rule="rms")
    assert found.blocks == {"layer/w": "dense", "layer/b": "dense"}
    assert found.nbytes == 4 * (20_001 + 8 * 8)
    assert "A 20001 (diagonal), G 8x8" in str(found)
    assert "sampled" in str(found)


def test_attention_in_bfloat16_with_dropout_and_batch_statistics():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.MultiHeadAttention(2, dtype=jnp.bfloat16)(nn.LayerNorm()(x))
            x = nn.Dropout(0.1, deterministic=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

    x, key = normal(2, 3, 4, dtype=jnp.float32), jax.random.key(0)
    variables = types.SimpleNamespace(**jax.eval_shape(Model().init, key, x))

    def loss_fn(params, batch):
        x, key, statistics = batch
        y, new = Model().apply(
            {"params": params, "batch_stats": statistics}, x, rngs=key, mutable=True
        )
        return losses.l2_loss(y).mean(), new

    batch = (x, key, variables.batch_stats)
    blocks = kfac_lite.describe(loss_fn, variables.params, batch, has_aux=True).blocks
    assert len(blocks) == 12
    for path, kind in blocks.items():
        assert kind == ("scale_and_shift" if "Norm" in path else "dense"), path


def on_host(function):
    compute_on = pytest.importorskip("jax.experimental.compute_on").compute_on
    if "out_memory_spaces" not in inspect.signature(compute_on).parameters:
        return compute_on("device_host")(jax.jit(function))
    space = jax.memory.Space.Device
    return compute_on(function, compute_type="device_host", out_memory_spaces=space)


def through_reference(y):
    reference = jax.new_ref(jnp.zeros_like(y))

    def write(i, _):
        reference[i] = y[i]

    lax.fori_loop(0, len(y), write, None)
    return reference[...]


def only_on_a_tpu(x, w):
    return jax.ffi.ffi_call("a_kernel_that_is_not_here", x)(x @ w)


PASSAGES = {
    "barrier": lambda w, x: jnp.matmul(*lax.optimization_barrier((x, w))),
    "transfer": lambda w, x: jnp.matmul(*jax.device_put((x, w), jax.devices()[0])),
    "compute_on": lambda w, x: on_host(jnp.matmul)(x, w),
    "tiled over the batch": lambda w, x: jnp.einsum(
        "bi,bio->bo", x, jnp.tile(w, (len(x), 1, 1))
    ),
    "tiled outputs": lambda w, x: x @ jnp.tile(w, (1, 2)),
    "reference": lambda w, x: through_reference(x @ w),
    "frozen reference": lambda w, x: jax.ref.freeze(jax.new_ref(x @ w)),
    "platform": lambda w, x: lax.platform_dependent(
        x, w, tpu=only_on_a_tpu, default=jnp.matmul
    ),
    "remat": jax.checkpoint(lambda w, x: x @ checkpoint_name(w, "w")),
}


@pytest.mark.parametrize("name", PASSAGES)
def test_a_layer_is_followed_through(name):
    w, x = normal(3, 3), normal(5, 3)

    def loss_fn(w, x):
        return losses.l2_loss(PASSAGES[name](w, x)).mean()

    assert kfac_lite.describe(loss_fn, w, x).blocks == {"": "dense"}
    want = np.kron(x.T @ x / 15, np.eye(3))
    assert_close(exact(loss_fn, w, x).to_dense(), want, 1e-9)


@pytest.mark.skipif("jax_remat3" not in jax.config.values, reason="It is a newer flag.")
def test_a_layer_is_followed_through_jaxs_new_remat():
    before = jax.config.values["jax_remat3"]
    params, x = {"w": normal(3, 2), "b": normal(2)}, normal(5, 3)

    def loss_fn(p, x):
        layer = jax.checkpoint(lambda p, x: x @ checkpoint_name(p["w"], "w") + p["b"])
        return losses.l2_loss(layer(p, x)).mean()

    jax.config.update("jax_remat3", True)
    try:
        kinds = kfac_lite.describe(loss_fn, params, x).blocks
        got = exact(loss_fn, params, x).to_dense()
    finally:
        jax.config.update("jax_remat3", before)
    rows = np.hstack([np.ones((5, 1)), x])
    assert kinds == {"b": "dense", "w": "dense"}
    assert_close(got, np.kron(rows.T @ rows / 10, np.eye(2)), 1e-9)


@pytest.mark.parametrize("sizes", [(3, 4, 2), (6, 0, 1)])
def test_each_expert_of_a_ragged_product_has_its_own_rows(sizes, monkeypatch):
    monkeypatch.setattr(dense_block, "ENTRIES_AT_ONCE", 50)

    def layer(w, x):
        return lax.ragged_dot(x, w, jnp.array(sizes, jnp.int32))

    def loop(w, x):
        return jnp.vstack([*map(jnp.matmul, np.split(x, np.cumsum(sizes)), w)])

    w, x = normal(3, 4, 2), normal(9, 4)
    got = exact(lambda w, x: losses.l2_loss(layer(w, x)).sum(), w, x).to_dense()
    assert_close(got, dense_hessian(lambda w: jnp.sum(loop(w, x) ** 2) / 2, w), 1e-9)


def assert_has_the_partial_traces(got, want, shape):
    """A merged product has the traces of the true block over either of its sides."""
    got, want = (np.reshape(x, shape * 2) for x in (got, want))
    for spec in ("iojo->ij", "ioip->op"):
        assert_close(np.einsum(spec, got), np.einsum(spec, want), 1e-9)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_a_kernel_that_is_also_used_transposed_gets_one_merged_product(scale):
    w, batch = normal(3, 2), (normal(5, 3), normal(7, 2))

    def loss_fn(w, batch):
        first = losses.l2_loss(batch[0] @ w @ normal(2, 2)).mean()
        return first + scale * losses.l2_loss(batch[1] @ w.T @ normal(3, 3)).sum()

    assert kfac_lite.describe(loss_fn, w, batch).blocks == {"": "dense"}
    want = dense_hessian(lambda w: loss_fn(w, batch), w)
    assert_has_the_partial_traces(exact(loss_fn, w, batch).to_dense(), want, (3, 2))


def test_a_tied_embedding_gets_one_merged_product():
    table, batch = normal(4, 3), (jnp.array([0, 2, 2, 3, 1]), normal(6, 3))

    def loss_fn(table, batch):
        looked_up = losses.l2_loss(table[batch[0]] @ normal(3, 3)).mean()
        return looked_up + losses.l2_loss(batch[1] @ table.T * normal(4)).mean()

    assert kfac_lite.describe(loss_fn, table, batch).blocks == {"": "embedding"}
    want = dense_hessian(lambda table: loss_fn(table, batch), table)
    assert_has_the_partial_traces(exact(loss_fn, table, batch).to_dense(), want, (4, 3))


DERIVATIVES = {
    "grad": lambda f, x: jax.grad(f)(x),
    "hessian": lambda f, x: jnp.trace(jax.hessian(f)(x)),
    "jvp": lambda f, x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1],
    "folx": lambda f, x: pytest.importorskip("folx").forward_laplacian(f)(x).laplacian,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_weights_under_a_derivative_get_kronecker_blocks(name):
    params, x = {"w": normal(2, 4), "b": normal(4), "v": normal(4, 1)}, normal(40, 2)

    def predict(p):
        def network(x):
            return (jnp.tanh(x @ p["w"] + p["b"]) @ p["v"])[0]

        return jax.vmap(lambda x: DERIVATIVES[name](network, x))(x)

    def loss_fn(p, _):
        return losses.l2_loss(predict(p)).mean()

    blocks = kfac_lite.describe(loss_fn, params, ()).blocks
    assert blocks["w"] == blocks["v"] == "dense"
    want = dense_ggn(predict, lambda z: jnp.mean(z**2) / 2, params)[4:, 4:]
    got = exact(loss_fn, params, ()).to_dense()[4:, 4:]
    for span in (slice(0, 4), slice(4, 12)):
        a, b = got[span, span], want[span, span]
        assert np.sum(a * b) > 0.8 * np.linalg.norm(a) * np.linalg.norm(b)
        assert 0.3 < np.trace(a) / np.trace(b) < 3


MERGED = {
    "plain": lambda p, w, x: x @ (w + 2 * p["a"] @ p["b"]),
    "transposed": lambda p, w, x: x @ (w.T + (2 * p["b"].T) @ p["a"].T).T,
    "heads": lambda p, w, x: jnp.einsum(
        "bi,ihd->bhd", x, (w + 2 * p["a"] @ p["b"]).reshape(4, 2, 2)
    ).reshape(-1, 4),
}


@pytest.mark.parametrize("name", [*MERGED, "before a scan", "inside a scan"])
def test_a_merged_low_rank_kernel_has_the_curvature_of_its_two_layers(name):
    stack = (3,) if "scan" in name else ()
    params = {"a": normal(*stack, 4, 2), "b": normal(*stack, 2, 4) / 4}
    frozen, x = normal(*stack, 4, 4) / 2, normal(5, 4)

    def apart(p, w, x):
        return x @ w + 2 * (x @ p["a"]) @ p["b"]

    def loss_of(layer):
        def loss_fn(p, x):
            if not stack:
                return losses.l2_loss(jnp.tanh(layer(p, frozen, x))).mean()
            if layer is None:
                turns, step = frozen + 2 * p["a"] @ p["b"], lambda x, w: x @ w
            else:
                turns, step = (p, frozen), lambda x, turn: layer(*turn, x)
            x, _ = lax.scan(lambda x, turn: (jnp.tanh(step(x, turn)), None), x, turns)
            return losses.l2_loss(x).mean()

        return loss_fn

    merged = loss_of(
        None if name == "before a scan" else MERGED.get(name, MERGED["plain"])
    )
    assert kfac_lite.describe(merged, params, x).blocks == {"a": "dense", "b": "dense"}
    want = exact(loss_of(apart), params, x).to_dense()
    assert_close(exact(merged, params, x).to_dense(), want, 1e-9)


@pytest.mark.parametrize("name", MERGED)
def test_the_kernel_beside_a_low_rank_product_may_be_trained_too(name):
    params = {"a": normal(4, 2), "b": normal(2, 4) / 4, "w": normal(4, 4) / 2}
    x = normal(5, 4)

    def merged(p, x):
        return losses.l2_loss(jnp.tanh(MERGED[name](p, p["w"], x))).mean()

    def apart(p, x):
        return losses.l2_loss(jnp.tanh(x @ p["w"] + 2 * (x @ p["a"]) @ p["b"])).mean()

    assert set(kfac_lite.describe(merged, params, x).blocks.values()) == {"dense"}
    want = exact(apart, params, x).to_dense()
    assert_close(exact(merged, params, x).to_dense(), want, 1e-9)


def test_a_product_of_parameters_that_is_no_kernel_spares_the_layer_after_it():
    params = {"codes": normal(5, 2), "first": normal(2, 3), "second": normal(3, 3)}

    def loss_fn(p, y):
        return losses.l2_loss(p["codes"] @ p["first"] @ p["second"], y).mean()

    blocks = kfac_lite.describe(loss_fn, params, normal(5, 3)).blocks
    assert blocks == {"codes": "tnt", "first": "tnt", "second": "dense"}
