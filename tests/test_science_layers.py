"""Complex weights, rescaled and masked kernels, and members that read one input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import science_models
import toys
from flax import serialization
from jax import lax
from jax.flatten_util import ravel_pytree
from toys import assert_close, dense_ggn, dense_hessian

import kfac_lite
from kfac_lite import losses, summaries
from kfac_lite._curvature import mapped

pytestmark = pytest.mark.usefixtures("float64")


def normal(*shape, seed=0):
    """Unlike the toys', this is in float64 even while the module is imported."""
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


def exact(loss_fn, params, batch, **options):
    return kfac_lite.estimate_curvature(loss_fn, params, batch, "exact", **options)


def first_step(loss_fn, params, batch, **options):
    tx = kfac_lite.scale_by_kfac(loss_fn, batch, estimator="exact", **options)

    @jax.jit
    def step(params, batch):
        grads = optax.tree.conj(jax.grad(loss_fn)(params, batch))
        return grads, tx.update(grads, tx.init(params), params, batch=batch)[0]

    return step(params, batch)


X, Y, MIXING = complex_normal(9, 3), complex_normal(9, 2, seed=1), complex_normal(2, 2)
W, B = complex_normal(3, 2, seed=2), complex_normal(2, seed=3)


def complex_loss(kernel, bias):
    def loss_fn(p, x):
        return losses.squared_error((x @ kernel(p) + bias(p)) @ MIXING, Y).mean()

    return loss_fn


PAIR = {"re": W.real, "im": W.imag, "b_re": B.real, "b_im": B.imag}
PAIRS = {
    "lax.complex": (
        PAIR,
        lambda p: lax.complex(p["re"], p["im"]),
        lambda p: lax.complex(p["b_re"], p["b_im"]),
    ),
    "a sum": (
        PAIR,
        lambda p: p["re"] + 1j * p["im"],
        lambda p: 1j * p["b_im"] + p["b_re"],
    ),
    "a conjugate": (PAIR, lambda p: p["re"] - 1j * p["im"], lambda p: 0 * B),
    "one array": (
        {"w": np.stack([W.real, W.imag], -1)},
        lambda p: p["w"][..., 0] + 1j * p["w"][..., 1],
        lambda p: B,
    ),
    "real gains": (
        {"re": W.real, "im": W.imag},
        lambda p: normal(2) * ((p["re"] + 1j * p["im"]) / 2 - normal(3, 2)),
        lambda p: B,
    ),
    "rescaled": (
        {"re": W.real, "im": W.imag},
        lambda p: (p["re"] + 1j * p["im"]) * complex_normal(2, seed=5),
        lambda p: B,
    ),
}


def check_every_method(curvature, want, params):
    vector = toys.flat(params)
    damped = want + 0.1 * np.eye(len(want))
    assert_close(curvature.to_dense(), want, 1e-9)
    assert_close(curvature.solve(params, 0.1), np.linalg.solve(damped, vector), 1e-9)
    assert_close(curvature.eigenvalues(), np.linalg.eigvalsh(want), 1e-9)
    assert_close(curvature.logdet(0.1), np.linalg.slogdet(damped)[1], 1e-9)
    assert_close(curvature.diagonal(), np.diag(want), 1e-9)
    assert_close((2 * curvature).trace(), 2 * np.trace(want).real, 1e-9)


@pytest.mark.parametrize("name", PAIRS)
def test_a_kernel_in_two_real_parts_is_one_hermitian_block(name):
    params, kernel, bias = PAIRS[name]
    params = {k: x for k, x in params.items() if name != "a conjugate" or x.ndim > 1}
    loss_fn = complex_loss(kernel, bias)
    assert set(kfac_lite.describe(loss_fn, params, X).blocks.values()) == {"dense"}
    want = dense_hessian(lambda p: loss_fn(p, X), params)
    check_every_method(exact(loss_fn, params, X), want, params)
    grads, step = first_step(loss_fn, params, X, step_rule="natural", damping=0.0)
    assert_close(step, np.linalg.solve(want, toys.flat(grads)), 1e-8)


@pytest.mark.parametrize("ekfac", [False, True])
def test_a_complex_kernel_has_the_hermitian_block(ekfac):
    params, loss_fn = {"b": B, "w": W}, complex_loss(lambda p: p["w"], lambda p: p["b"])
    jacobian = np.kron(np.hstack([np.ones((9, 1)), X]), MIXING.T)
    want = jacobian.conj().T @ jacobian / 9
    check_every_method(exact(loss_fn, params, X, ekfac=ekfac), want, params)
    product = ravel_pytree(kfac_lite.ggn_vector_product(loss_fn, params, X, params))[0]
    assert_close(product, want @ ravel_pytree(params)[0], 1e-9)

    inverse = "ekfac" if ekfac else "auto"
    grads, step = first_step(
        loss_fn, params, X, step_rule="natural", damping=0.0, inverse=inverse
    )
    assert_close(
        ravel_pytree(step)[0], np.linalg.solve(want, ravel_pytree(grads)[0]), 1e-8
    )


@pytest.mark.parametrize("level", [1, 3])
def test_complex_leaves_are_trained_restored_and_summarised(level):
    """As with `optax.adam`, the caller conjugates the gradient."""
    params = {"b": B, "w": W, "gain": B.conj()}

    def loss_fn(p, x):
        return losses.squared_error((x @ p["w"] + p["b"]) * p["gain"], Y).mean()

    rate = optax.linear_schedule(0.3, 0, 210)
    tx = kfac_lite.kfac(rate, **toys.model_arguments(level, loss_fn, X))

    @jax.jit
    def step(params, state):
        grads = optax.tree.conj(jax.grad(loss_fn)(params, X))
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), grads, updates

    start = run = params, tx.init(params)
    for _ in range(200):
        run, grads, updates = step(*run)
    rows = np.hstack([np.ones((9, 1)), X])
    assert_close(loss_fn(run[0], X), np.linalg.lstsq(rows, Y)[1].mean() / 9, 1e-2)

    stored = serialization.msgpack_restore(serialization.to_bytes(run))
    toys.assert_same(step(*kfac_lite.restore(start, stored)), step(*run))

    scalars, _ = summaries._health.measure(run[1], grads, updates, True)
    g, u = toys.flat(grads), toys.flat(updates)
    cosine = -np.vdot(g, u).real / np.linalg.norm(g) / np.linalg.norm(u)
    assert_close(scalars["angle_degrees"], np.degrees(np.arccos(cosine)))
    assert toys.flat(scalars).dtype == float


@pytest.mark.parametrize("model", science_models.MODELS)
def test_the_models_of_science_have_no_fallback(model):
    params, loss_fn, batch = model()
    found = kfac_lite.describe(loss_fn, params, batch)
    kinds = zip(jax.tree.leaves(params), found.blocks.values(), strict=True)
    assert {kind for x, kind in kinds if x.ndim > 1} == {"dense"}
    assert "tnt" not in found.blocks.values()


@pytest.mark.parametrize("x", [X, X.real])
def test_a_real_kernel_may_act_in_complex_arithmetic(x):
    def loss_fn(w, x):
        return losses.l2_loss(x @ (2j * w) * MIXING[0], Y).mean()

    want = dense_hessian(lambda w: loss_fn(w, x), W.real)
    assert_close(exact(loss_fn, W.real, x).to_dense(), want, 1e-9)


def test_a_real_kernel_with_complex_gains_falls_back():
    def loss_fn(w, x):
        return losses.l2_loss(x @ (B * w), Y).mean()

    assert "complex" in kfac_lite.describe(loss_fn, W.real, X).reasons[""]


def straight_through(w):
    return w + lax.stop_gradient(jnp.round(4 * w) / 4 - w)


@jax.custom_vjp
def binarised(w):
    return jnp.sign(w)


binarised.defvjp(lambda w: (jnp.sign(w), w), lambda w, g: (g * (jnp.abs(w) < 1),))
MASK = np.triu(np.ones((4, 3)), -1)
MAPS = {
    "a gain": lambda w: normal(3, seed=7) * w,
    "a mask": lambda w: MASK * w,
    "a selection": lambda w: jnp.where(MASK > 0, w, 0).T.T,
    "weight normalisation": lambda w: w / jnp.linalg.norm(w, axis=0),
    "standardisation": lambda w: (w - w.mean(0)) / w.std(0),
    "spectral normalisation": lambda w: w / jnp.linalg.norm(w.T @ (w @ jnp.ones(3))),
    "straight through": straight_through,
    "a custom derivative": binarised,
}
PARAMS, ROWS = {"w": normal(4, 3), "b": normal(3)}, normal(11, 4)


def mapped_layer(name):
    def predict(p, x=ROWS):
        return (x @ MAPS[name](p["w"]) + p["b"]) @ normal(3, 3)

    return predict, lambda p, x: losses.l2_loss(predict(p, x)).mean()


@pytest.mark.parametrize("name", MAPS)
def test_a_mapped_kernel_has_its_exact_block(name):
    predict, loss_fn = mapped_layer(name)
    found = kfac_lite.describe(loss_fn, PARAMS, ROWS)
    assert found.blocks == {"b": "dense", "w": "dense"} and not found.reasons
    want = dense_ggn(predict, lambda z: jnp.mean(z**2) / 2, PARAMS)
    check_every_method(exact(loss_fn, PARAMS, ROWS), want, PARAMS)


def test_a_large_mapped_block_is_solved_exactly_or_refused(monkeypatch):
    monkeypatch.setattr(mapped, "LARGEST_DENSE", 5)
    predict, loss_fn = mapped_layer("weight normalisation")
    want = dense_ggn(predict, lambda z: jnp.mean(z**2) / 2, PARAMS)
    curvature = exact(loss_fn, PARAMS, ROWS)
    solved = np.linalg.solve(want + 0.01 * np.eye(15), toys.flat(PARAMS))
    assert_close(curvature.solve(PARAMS, 0.01), solved, 1e-9)
    for method in (curvature.eigenvalues, lambda: curvature.logdet(1.0)):
        with pytest.raises(ValueError, match=r"'w' is rescaled.*example_params"):
            method()


def test_the_natural_step_of_a_rescaled_kernel_is_newtons():
    _, loss_fn = mapped_layer("a gain")
    grads, step = first_step(loss_fn, PARAMS, ROWS, step_rule="natural", damping=0.0)
    hessian = dense_hessian(lambda p: loss_fn(p, ROWS), PARAMS)
    assert_close(step, np.linalg.solve(hessian, toys.flat(grads)), 1e-8)


@pytest.mark.parametrize("options", [{}, {"step_rule": "natural"}, None])
def test_masked_entries_never_move(options):
    def loss_at(level):
        return lambda p, x: losses.l2_loss(
            mapped_layer("a mask")[0](p, x)[:, :2] @ W.real[:2]
        ).mean()

    tx = toys.variant(3, options, loss_at, ROWS)
    params, _ = toys.train(tx, 20, PARAMS, ROWS, loss_at(3))
    assert ((params["w"] == PARAMS["w"]) == (MASK == 0)).all()
    assert loss_at(3)(params, ROWS) < 0.95 * loss_at(3)(PARAMS, ROWS)


def test_a_stack_of_masked_kernels_is_followed_into_and_inside_a_scan():
    stack, mask, x = normal(2, 3, 3), np.tri(3), normal(5, 3)

    def run(w, x, inside):
        def layer(x, w):
            return jnp.tanh(x @ (w * mask if inside else w)), None

        return losses.l2_loss(lax.scan(layer, x, w)[0]).mean()

    keep = np.tile(mask.ravel(), 2)
    want = exact(lambda w, x: run(w, x, False), stack * mask, x).to_dense()
    for loss_fn in (lambda w, x: run(w, x, True), lambda w, x: run(w * mask, x, False)):
        assert_close(
            exact(loss_fn, stack, x).to_dense(), keep[:, None] * want * keep, 1e-9
        )


def test_a_kernel_with_two_different_maps_falls_back():
    def loss_fn(w, x):
        return losses.l2_loss(x @ (MASK * w) + x**2 @ ((1 - MASK) * w)).mean()

    assert "differently" in kfac_lite.describe(loss_fn, PARAMS["w"], ROWS).reasons[""]


@pytest.mark.parametrize("wrapper", [nn.WeightNorm, nn.SpectralNorm])
def test_flaxs_normalised_layers_keep_their_kind(wrapper):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            extra = {"update_stats": False} if wrapper is nn.SpectralNorm else {}
            x = jnp.tanh(wrapper(nn.Conv(3, (2,)))(x, **extra))
            return wrapper(nn.Dense(2))(x, **extra)

    x = normal(2, 4, 2)
    variables = jax.jit(Model().init)(jax.random.key(0), x)

    def loss_fn(p, x):
        return losses.l2_loss(Model().apply(variables | {"params": p}, x)).mean()

    found = kfac_lite.describe(loss_fn, variables["params"], x)
    assert not found.reasons
    assert [found.blocks[f"{x}_0/kernel"] for x in ("Conv", "Dense")] == [
        "conv",
        "dense",
    ]


def dense_members(p, x, broadcast):
    if broadcast:
        return jnp.einsum("ebi,eio->ebo", jnp.tile(x, (3, 1, 1)), p["w"]) + p["b"]
    return jnp.einsum("bi,eio->ebo", x, p["w"]) + p["b"]


def conv_members(p, x, broadcast):
    return jax.vmap(
        lambda w, x: lax.conv(x[:, None], w, (1,), "VALID"),
        (0, 0 if broadcast else None),
    )(p["w"], jnp.tile(x, (3, 1, 1)) if broadcast else x)


@pytest.mark.parametrize(
    ("members", "shapes"),
    [
        (dense_members, {"w": (3, 4, 5), "b": (3, 1, 5)}),
        (conv_members, {"w": (3, 5, 1, 2)}),
    ],
)
def test_members_step_alike_whether_or_not_their_input_is_broadcast(members, shapes):
    params = {name: normal(*shape) for name, shape in shapes.items()}

    def step(broadcast):
        def loss_fn(p, x):
            y = jnp.tanh(members(p, x, broadcast)).reshape(3, len(x), -1)
            gated = jnp.einsum("e,ebo->bo", jnp.array([1, 1e-3, 0.5]), y)
            return losses.l2_loss(gated @ normal(y.shape[-1], 2)).mean()

        return first_step(loss_fn, params, ROWS)[1]

    shared = step(False)
    assert_close(shared, step(True), 1e-9)
    sizes = np.linalg.norm(shared["w"].reshape(3, -1), axis=1)
    assert sizes.min() > 0.5 * sizes.max()


def test_attention_heads_on_a_first_axis_stay_one_block():
    def loss_fn(p, x):
        q, k, v = (jnp.einsum("btd,ndh->btnh", x, p[name]) for name in "qkv")
        return losses.l2_loss(jax.nn.dot_product_attention(q, k, v)).mean()

    params = dict.fromkeys("qkv", normal(2, 5, 3))
    assert str(kfac_lite.describe(loss_fn, params, normal(2, 4, 5))).count("G 6x6") == 3


def test_a_bias_under_jvp_joins_its_kernel():
    params, x = {"b": normal(4), "w": normal(2, 4)}, normal(6, 2)

    def loss_fn(p, x):
        both = jax.jvp(lambda x: x @ p["w"] + p["b"], (x,), (jnp.sin(x),))
        return losses.l2_loss(jnp.stack(both)).mean()

    assert set(kfac_lite.describe(loss_fn, params, x).blocks.values()) == {"dense"}
    want = dense_hessian(lambda p: loss_fn(p, x), params)
    assert_close(exact(loss_fn, params, x).to_dense(), want, 1e-9)


@pytest.mark.parametrize(("outputs", "loops"), [((), False), ((3,), True)])
def test_per_class_takes_one_pass_where_the_last_axis_is_the_examples(outputs, loops):
    def loss_fn(w, x):
        return losses.squared_error(jnp.tanh(x @ w)).mean()

    def estimate(w):
        return kfac_lite.estimate_curvature(loss_fn, w, ROWS, "per_class").to_dense()

    w = normal(4, *outputs)
    assert ("scan[" in str(jax.make_jaxpr(estimate)(w))) == loops
    assert_close(estimate(w), exact(loss_fn, w, ROWS).to_dense(), 1e-9)
