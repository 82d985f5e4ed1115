"""Averages against ``numpy.average`` with the weights written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kfac_lite.accumulators import Accumulator, MovingAverage, mean_over_chunks


@pytest.mark.parametrize("seed", range(3))
def test_moving_average_is_the_weighted_mean(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(6, 3))
    decays, weights = rng.uniform(size=6), rng.uniform(0.1, 5, size=6)
    final = weights * [decays[i + 1 :].prod() for i in range(6)]

    with jax.enable_x64(True):
        average, _ = jax.lax.scan(
            lambda average, step: (average.update(*step), None),
            MovingAverage.zeros_like({"x": values[0]}),
            ({"x": values}, decays, weights),
        )

    expected = np.average(values, axis=0, weights=final)
    np.testing.assert_allclose(average.value["x"], expected, rtol=1e-12)
    np.testing.assert_allclose(average.weight, final.sum(), rtol=1e-12)


@pytest.mark.parametrize("x64", [False, True])
def test_moving_average_keeps_its_types_and_can_be_donated(x64):
    shape = jax.ShapeDtypeStruct((2,), jnp.bfloat16)
    with jax.enable_x64(x64):
        start = MovingAverage.zeros_like([shape, shape, jnp.float32(1)])
        before = jax.tree.map(jax.typeof, start)
        new = [np.ones(2), np.ones(2), 1.0]
        end = jax.jit(lambda a: a.update(new, np.float64(0.9)), donate_argnums=0)(start)
        assert jax.tree.map(jax.typeof, end) == before
        assert end.weight.dtype == jnp.float32
        assert not jax.typeof(MovingAverage.zeros_like(1.0).value).weak_type


def test_values_without_weight_are_ignored():
    empty = MovingAverage.zeros_like(0.0)
    assert empty.update(np.nan, 0.9, weight=0) == (0, 0)
    assert empty.update(3.0, 0.9).update(np.nan, 0.0, weight=0) == (3, 0)
    assert Accumulator.zeros_like(0.0).add(np.nan, 0).mean() == 0
    assert Accumulator.zeros_like(0.0).add(3.0, 2).add(np.inf, 0).mean() == 3


def test_accumulator_weighs_chunks_and_devices_by_size():
    rng = np.random.default_rng(0)
    means, sizes = rng.normal(size=(8, 2)), rng.integers(0, 9, size=(8, 2))

    def on_device(means, sizes):
        total = Accumulator.zeros_like(means[0])
        return total.add(means[0], sizes[0]).add(means[1], sizes[1]).mean("i")

    got = jax.pmap(on_device, "i")(means, sizes)
    np.testing.assert_allclose(got, np.average(means, weights=sizes), rtol=1e-5)


def test_accumulator_widens_half_precision_and_integers():
    value = [jnp.float16(60_000), 1]
    total = Accumulator.zeros_like(value).add(value, 3).add([jnp.float16(0), 0])
    assert total.mean() == [45_000, 0.75]


@pytest.mark.parametrize("chunk_size", [1, 4, 5, 10, 64])
def test_mean_over_chunks_is_the_mean_over_the_batch(chunk_size):
    x = np.random.default_rng(0).normal(size=(10, 3))
    seen = []

    def moments(batch):
        seen.append(len(batch["x"]))
        return batch["x"].mean(0), batch["x"].T @ batch["x"] / len(batch["x"])

    mean, second = jax.jit(lambda b: mean_over_chunks(moments, b, chunk_size))({"x": x})

    np.testing.assert_allclose(mean, x.mean(0), atol=1e-6)
    np.testing.assert_allclose(second, x.T @ x / 10, atol=1e-6)
    assert len(seen) <= 2
    assert max(seen) <= chunk_size


@pytest.mark.parametrize("check_vma", [False, True])
def test_mean_over_chunks_and_devices(check_vma):
    mapped = jax.shard_map(
        lambda x: mean_over_chunks(lambda c: (c.mean(), 1.0), x, 2, axis_name="i"),
        mesh=jax.sharding.Mesh(jax.devices(), "i"),
        in_specs=jax.P("i"),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    assert jax.jit(mapped)(np.arange(40.0)) == (19.5, 1.0)


def test_gradient_over_chunks_is_right_in_a_fraction_of_the_memory():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2048, 2)), rng.normal(size=(2, 256))

    def loss(w, x):
        return jnp.mean(jnp.sin(x @ w))

    def chunked(w, x):
        return mean_over_chunks(lambda rows: loss(w, rows), x, 16)

    whole, parts = (jax.jit(jax.grad(f)).lower(w, x).compile() for f in (loss, chunked))

    np.testing.assert_allclose(parts(w, x), x.T @ np.cos(x @ w) / 2**19, atol=1e-8)
    memory = [
        program.memory_analysis().temp_size_in_bytes for program in (whole, parts)
    ]
    assert memory[1] < memory[0] / 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MovingAverage.zeros_like({"n": 1}), "int32, the dtype of leaf 'n'"),
        (lambda: MovingAverage.zeros_like(0.0).update(1.0, 1.5), "`decay`"),
        (lambda: MovingAverage.zeros_like(0.0).update(1.0, 0.5, -1), "`weight`"),
        (lambda: MovingAverage.zeros_like([np.ones(2)]).update([1.0], 0.5), "shapes"),
        (lambda: Accumulator.zeros_like(0.0).add(1.0, np.ones(2)), "must be a scalar"),
        (lambda: mean_over_chunks(jnp.mean, np.ones(0), 2), "no rows"),
        (lambda: mean_over_chunks(jnp.mean, np.ones(2), 0), "`chunk_size`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
