"""What only the program shows: its speed, and an accelerator's precision."""

import itertools
import re

import jax
import jax.extend
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from toys import normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._kfac import stacks

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="These read a CPU's programs."
)


def test_a_step_holds_only_convolutions_that_a_cpu_runs_fast_in_a_branch():
    whole = {name: normal(2, 2, 3, 3) for name in ("first", "frozen", "last")}
    own, x = {name: whole[name] for name in ("first", "last")}, normal(2, 2, 4, 4)

    def loss_fn(params, x):
        for kernel in params.values():
            x = jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))
        return losses.l2_loss(x).mean()

    tx = kfac_lite.scale_by_kfac(loss_fn, x, example_params=whole)
    step = jax.jit(tx.update).lower(own, tx.init(own), own, batch=x, full_params=whole)
    layouts = re.findall(r"dim_labels=([\w>-]+)", step.as_text("hlo"))
    assert layouts == ["b01f_01io->b01f"] * 5  # Three forward, and two backward.


@pytest.mark.parametrize("inverse", ["cholesky", "eigh"])
def test_a_factor_passes_through_a_step_without_being_transposed(inverse):
    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    w, x = normal(201, 3), normal(4, 201)
    tx = kfac_lite.scale_by_kfac(loss_fn, x, inverse=inverse)
    text = jax.jit(tx.update).lower(w, tx.init(w), w, batch=x).compile().as_text()
    branches = "".join(re.findall(r"= (.*) conditional\(", text))
    assert set(re.findall(r"\[1,201,201\]{(.*?)}", branches)) == {"2,1,0"}


def products(function, *arguments):
    """Returns the precision and the types of each product, on any platform."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
                precision = eqn.params["precision"]
                types = {x.aval.dtype.name for x in eqn.invars}
                yield precision and precision[0].name, *types
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return set(walk(jax.make_jaxpr(function)(*arguments).jaxpr))


EVERY_KIND = {
    "table": normal(4, 5),
    "conv": normal(2, 2, 3),
    "w": normal(5, 3),
    "b": normal(3),
    "fallback": normal(3, 2),
}
TOKENS = jnp.array([[0, 1], [2, 1]])


def loss_with(precision):
    def loss_fn(p, x):
        x = lax.conv(p["table"][x], p["conv"], (1,), "SAME", precision).mean(1)
        z = jnp.dot(x, p["w"], precision=precision) + p["b"]
        z += jnp.sin(p["fallback"]).sum(1)
        return losses.softmax_cross_entropy(z, jnp.eye(3)[:2]).mean()

    return loss_fn


def user_of_factors(name, loss_fn):
    """Returns a function of the parameters that measures factors and applies them."""
    if name.startswith("curvature"):

        def use(p):
            ekfac = name.endswith("ekfac")
            found = kfac_lite.estimate_curvature(
                loss_fn, p, TOKENS, "exact", ekfac=ekfac
            )
            return found.multiply(p), found.solve(p, 1e-6), found.diagonal()

        return use
    rule, _, inverse = name.partition(" ")
    if name == "adaptive":
        tx = kfac_lite.adaptive_kfac(loss_fn, TOKENS)
    elif name == "swap":
        tx = kfac_lite.kfac(1e-2)
    else:
        options = {"step_rule": rule, "inverse": inverse or "auto"}
        tx = kfac_lite.kfac(1e-2, loss_fn, TOKENS, **options)
    return lambda p: tx.update(p, tx.init(p), p, batch=TOKENS)


@pytest.mark.filterwarnings("ignore:These matrices")
@pytest.mark.parametrize(
    "name", ["natural", "natural ekfac", "adaptive", "curvature", "curvature ekfac"]
)
def test_lightly_damped_factors_are_made_and_used_in_full_precision(name):
    """The model's own products say "default". One that says nothing would be ours."""
    found = products(user_of_factors(name, loss_with("default")), EVERY_KIND)
    assert found == {("HIGHEST", "float32"), ("DEFAULT", "float32")}


@pytest.mark.filterwarnings("ignore:These matrices")
@pytest.mark.parametrize("name", ["swap", "auto", "auto ekfac", "polar newton_schulz"])
def test_a_request_for_the_highest_precision_reaches_every_product(name):
    step = user_of_factors(name, loss_with(None))
    assert (None, "bfloat16") in products(step, EVERY_KIND)
    with jax.default_matmul_precision("highest"):
        assert products(step, EVERY_KIND) == {("HIGHEST", "float32")}


@pytest.mark.filterwarnings("ignore:These matrices")
@pytest.mark.parametrize("preset", ["BF16_BF16_F32_X6", "BF16_BF16_F32_X9"])
def test_a_tpus_names_for_the_highest_precision_count_as_that(preset):
    with jax.default_matmul_precision(preset):
        program = jax.make_jaxpr(user_of_factors("auto", loss_with(None)))(EVERY_KIND)
    assert not re.search(r"\bb?f16\[", str(program))


def test_the_update_lowers_to_a_few_times_the_operations_of_muon(monkeypatch):
    monkeypatch.setattr(stacks, "_on_an_accelerator", lambda: True)
    widths = 8, 256, 256, 256, 256, 32
    params = [(normal(m, n), normal(n)) for m, n in itertools.pairwise(widths)]

    def loss_fn(params, x):
        for w, b in params:
            x = jnp.tanh(x @ w + b)
        return jnp.mean(x**2)

    def count(tx):
        traced = jax.jit(tx.update).trace(
            params, jax.eval_shape(tx.init, params), params
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return len(re.findall(r'= "?(stablehlo|chlo|func)\.|= call ', text))

    ours = count(kfac_lite.kfac(1e-2, loss_fn, normal(256, 8)))
    assert ours < 4 * count(optax.contrib.muon(1e-2))


def test_a_narrow_networks_half_precision_products_need_no_more_padding(monkeypatch):
    monkeypatch.setattr(stacks, "_on_an_accelerator", lambda: True)
    params = [(normal(20, 20), normal(20))] * 3
    tx = kfac_lite.kfac(1e-2)
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"dot_general.*-> tensor<\d+x(\d+)x(\d+)xbf16>", text)
    assert set(found) == {("24", "24")}


def distinct_kernels(text):
    """Counts the fused computations that differ in more than their names."""
    bodies = dict(re.findall(r"\n(%[\w.-]+) [^\n]*\{\n(.*?)\n\}", text, re.S))
    labels = r"%[\w.-]+|, (metadata|backend_config|frontend_attributes)=.*"
    called = re.findall(r" fusion\(.*calls=(%[\w.-]+)", text)
    return len({re.sub(labels, "", bodies[name]) for name in called})


@pytest.mark.parametrize("swap", [False, True])
def test_a_deeper_model_needs_no_more_kernels(swap):
    def loss_fn(layers, x):
        for p in layers:
            x += jnp.tanh(x * p["scale"] @ p["up"] + p["bias"]) @ p["down"]
        return losses.l2_loss(x).mean()

    def count(depth):
        shapes = {"scale": (8,), "up": (8, 10), "bias": (10,), "down": (10, 8)}
        params, x = [{k: normal(*n) for k, n in shapes.items()}] * depth, normal(4, 8)
        tx = kfac_lite.kfac(1e-2, *(() if swap else (loss_fn, x)))
        state = jax.eval_shape(tx.init, params)
        step = jax.jit(tx.update).lower(params, state, params, batch=x)
        return distinct_kernels(step.compile().as_text())

    # The compiler fuses a few operations differently, but 16 matrices are added.
    assert 20 < count(12) < count(4) + 16


def test_many_tiny_factors_are_not_padded_to_the_size_of_a_wide_one():
    """A depthwise convolution has two factors for each channel."""

    def loss_fn(p, x):
        x = jnp.tanh(jnp.einsum("bci,cio->bco", x, p["each"])).mean(1)
        return losses.l2_loss(x @ p["w"]).mean()

    params, x = {"each": normal(2000, 3, 2), "w": normal(2, 64)}, normal(4, 2000, 3)
    tx = kfac_lite.kfac(1e-2, loss_fn, x)
    step = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params)
    assert step.compile().memory_analysis().temp_size_in_bytes < 10e6
