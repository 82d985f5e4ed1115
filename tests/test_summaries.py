"""Summaries against NumPy and SciPy, read back with TensorBoard's own readers."""

import io
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.spatial
import scipy.stats
from PIL import Image
from tensorboard.backend.event_processing import (
    event_accumulator,
    plugin_event_accumulator,
)
from tensorboard.util import tensor_util

import kfac_lite
from kfac_lite import summaries


def read(logdir):
    """Returns {tag: {step: array}}, as TensorBoard's dashboards get it."""
    events = plugin_event_accumulator.EventAccumulator(str(logdir)).Reload()
    return {
        tag: {
            e.step: tensor_util.make_ndarray(e.tensor_proto)
            for e in events.Tensors(tag)
        }
        for tag in events.Tags()["tensors"]
    }


@pytest.mark.parametrize("scale", [1.0, 1e30, 1e-30])
def test_statistics_describe_the_finite_entries(scale):
    finite = np.append(np.random.default_rng(0).normal(size=14) * scale, [0.0, 0.0])
    x = np.append(finite, [np.nan, np.nan, np.nan, -np.inf]).reshape(4, 5)

    got = jax.jit(summaries.statistics)({"w": x})["w"]

    moments = [finite.mean(), finite.std(), finite.min(), finite.max()]
    expected = [*moments, np.linalg.norm(finite), 0.1, 0.15, 0.05]
    np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("x", [np.zeros((0, 3)), np.full(2, np.nan)])
def test_statistics_of_nothing_finite(x):
    got = summaries.statistics(x)
    assert np.isnan(got[:4]).all()
    assert got.norm == 0
    assert got.nan_fraction == bool(x.size)


def test_half_precision_is_reduced_in_float32():
    got = summaries.statistics(jnp.full(10_000, 1000.0, jnp.float16))
    np.testing.assert_allclose([got.mean, got.norm], [1e3, 1e5], rtol=1e-6)


def test_a_complex_leaf_is_described_by_its_absolute_values():
    z = jnp.array([3 + 4j, 0, -12j, complex(1, np.nan)])
    for describe in (summaries.statistics, summaries.histograms):
        got, want = describe(z), describe(jnp.array([5, 0, 12, np.nan]))
        np.testing.assert_allclose(np.hstack(got), np.hstack(want), rtol=1e-6)


def test_histograms_match_numpy():
    x = np.random.default_rng(0).normal(size=(50, 20)).astype(np.float32)
    counts, edges = np.histogram(x, bins=7)

    got = jax.jit(lambda x: summaries.histograms(x, 7))(np.append(x, [np.nan, np.inf]))

    np.testing.assert_allclose(got.edges, edges, atol=1e-6)
    np.testing.assert_array_equal(got.counts, counts)


@pytest.mark.parametrize("x", [[0.1] * 3, [-3e38, 0.0, 3e38], [1.0, 1.0, 1.0000001]])
def test_histograms_of_extreme_ranges_lose_nothing(x):
    edges, counts = summaries.histograms(np.float32(x))
    assert np.isfinite(edges).all()
    assert np.all(edges[1:] >= edges[:-1])
    assert counts.min() >= 0
    assert counts.sum() == 3


def test_reductions_accept_explicitly_sharded_tensors():
    mesh = jax.make_mesh((4, 2), ("a", "b"))
    x = np.arange(32.0).reshape(8, 4)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a", "b")))
    assert summaries.statistics(sharded).mean == pytest.approx(15.5)
    np.testing.assert_array_equal(summaries.histograms(sharded, 2).counts, [16, 16])


def test_scalars_and_text_are_tagged_by_path(tmp_path):
    with summaries.Writer(tmp_path / "new") as writer:
        writer.scalars(1, {"train": {"loss": jnp.bfloat16(2.5)}, "done": False})
        writer.scalars(jnp.array(2), {"train/loss": 1.5})
        writer.scalars(2, {"grads": summaries.statistics({"w": jnp.array([3, 4])})})
        writer.text(3, {"sample": "naïve ☃"})

    got = read(tmp_path / "new")
    assert got["train/loss"] == {1: 2.5, 2: 1.5}
    assert got["done"] == {1: 0.0}
    assert got["grads/w/norm"] == {2: 5.0}
    assert got["sample"][3].item().decode() == "naïve ☃"


def test_histograms_from_values_buckets_and_a_gaussian(tmp_path):
    tree = {
        "array": jnp.array([0.0, 1.0, 4.0]),
        "list": [0, 1, 4],
        "buckets": summaries.Histogram([0, 1, 3, 7, 9], [0, 5, 0.5, 0]),
        "gap": summaries.Histogram([0, 1, 2, 3], [1, np.nan, 2]),
        "gaussian": summaries.Histogram.gaussian(3.0, 2.0),
    }
    with summaries.Writer(tmp_path) as writer:
        writer.histograms(0, tree, buckets=2)

    got = {tag: steps[0] for tag, steps in read(tmp_path).items()}
    assert got["array"].tolist() == got["list"].tolist() == [[0, 2, 2], [2, 4, 1]]
    assert got["buckets"].tolist() == [[1, 3, 5], [3, 7, 0.5]]
    assert got["gap"].tolist() == [[0, 1, 1], [1, 2, 0], [2, 3, 2]]
    left, right, mass = got["gaussian"].T
    cdf = scipy.stats.norm(3.0, 2.0).cdf
    np.testing.assert_allclose(mass, cdf(right) - cdf(left), atol=1e-6)
    assert mass.sum() > 0.9999


def test_images_come_back_pixel_for_pixel(tmp_path):
    colour = np.random.default_rng(0).integers(256, size=(2, 3, 4, 3))
    grey = jnp.array([[0.0, 0.2, 1.0], [jnp.nan, jnp.inf, -1.0]])
    with summaries.Writer(tmp_path) as writer:
        writer.images(0, {"colour": colour, "grey": grey})

    events = event_accumulator.EventAccumulator(str(tmp_path)).Reload()

    def pixels(tag):
        return np.array(
            Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string))
        )

    np.testing.assert_array_equal(pixels("colour"), np.hstack([colour[0], colour[1]]))
    np.testing.assert_array_equal(pixels("grey"), [[0, 51, 255], [0, 255, 0]])


def test_empty_and_non_finite_values_do_not_end_a_run(tmp_path):
    empty = np.zeros((0, 3))
    with summaries.Writer(tmp_path) as writer:
        writer.scalars(0, {})
        writer.scalars(0, {"nan": np.nan, "huge": 1e300, "empty": empty, "none": None})
        writer.images(0, {"empty": empty})
        writer.text(0, {"blank": ""})
        writer.histograms(0, {"a": empty, "b": [], "c": jnp.full(2, jnp.nan)})
        writer.histograms(0, {"d": summaries.Histogram([], [])})
        writer.histograms(0, {"e": summaries.Histogram.gaussian(np.nan, np.inf)})
        writer.histograms(0, {"point": summaries.Histogram.gaussian(1.0, 0.0)})

    got = read(tmp_path)
    assert set(got) == {"nan", "huge", "blank", "point"}
    assert np.isnan(got["nan"][0])
    assert got["huge"][0] == np.inf


def test_a_resumed_run_replaces_what_came_after_its_checkpoint(tmp_path):
    with summaries.Writer(tmp_path) as writer:
        for step in range(4):
            writer.scalars(step, {"loss": 1.0})
    # Readers go through the files in order of name, which starts with the second.
    (earlier,) = tmp_path.iterdir()
    earlier.rename(tmp_path / "events.out.tfevents.0")
    with summaries.Writer(tmp_path, start_step=2) as writer:
        writer.scalars(2, {"loss": 2.0})
        writer.flush()
        assert read(tmp_path)["loss"] == {0: 1.0, 1: 1.0, 2: 2.0}


def test_health_matches_the_factors_worked_out_by_hand(tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 3)) * [1.0, 3.0, 10.0]
    params = {"w": jnp.ones((3, 2))}

    def loss_fn(params, x):
        return kfac_lite.losses.l2_loss(x @ params["w"]).sum(-1).mean()

    inner = kfac_lite.kfac(
        0.1, loss_fn, x, damping=0.25, estimator="exact", step_rule="rms"
    )
    tx = optax.chain(optax.clip(1e6), inner)
    update, grads = jax.jit(tx.update), jax.grad(loss_fn)(params, x)
    updates, state = update(grads, tx.init(params), params, batch=x)
    broken = {"w": grads["w"] * jnp.nan}
    nothing, skipped = update(broken, state, params, batch=x)
    with summaries.Writer(tmp_path) as writer:
        writer.health(1, state, grads, updates)
        writer.health(2, skipped, broken, nothing)
        writer.health(3, skipped, grads, nothing)
        writer.health(4, skipped, spectra=False)

    got = {tag.removeprefix("kfac/"): steps for tag, steps in read(tmp_path).items()}
    spectrum = np.linalg.eigvalsh(x.T @ x / len(x))
    distance = scipy.spatial.distance.cosine(-grads["w"].ravel(), updates["w"].ravel())
    expected = {
        "damping": 0.25,
        "angle_degrees": np.degrees(np.arccos(1 - distance)),
        "trace/w/A": spectrum.sum(),
        "trace/w/G": 2.0,
        "condition/w/A": spectrum[-1] / spectrum[0],
        "condition/w/G": 1.0,
    }
    assert {tag: got[tag][1] for tag in expected} == pytest.approx(expected, rel=1e-3)
    left, right, counts = got["log10_spectrum/w/A"][1].T
    np.testing.assert_allclose(
        10 ** np.array([left[0], right[-1]]), spectrum[::2], 1e-3
    )
    assert counts.sum() == 3
    assert got["skipped_steps"] == {1: 0, 2: 1, 3: 1, 4: 1}
    assert np.isnan([got["angle_degrees"][step] for step in (2, 3)]).all()
    assert 4 not in got["angle_degrees"] and 4 not in got["condition/w/A"]


def test_health_of_zero_and_singular_factors(tmp_path):
    tx, grads = kfac_lite.kfac(0.1), {"dead": np.zeros((2, 2)), "flat": np.ones((2, 2))}
    _, state = jax.jit(tx.update)(grads, tx.init(grads))
    with summaries.Writer(tmp_path) as writer:
        writer.health(0, state)
        with pytest.raises(ValueError, match="both `grads` and `updates`"):
            writer.health(0, state, grads)
        with pytest.raises(ValueError, match="holds no K-FAC state"):
            writer.health(0, optax.adam(0.1).init(grads))

    dead, _, flat, _ = (
        x[0] for tag, x in sorted(read(tmp_path).items()) if "condition" in tag
    )
    assert np.isnan(dead) and 1e6 < flat <= 2**23


@pytest.mark.parametrize(
    ("method", "tree", "message"),
    [
        ("scalars", 1.0, "needs a name"),
        ("scalars", {"a": {"b": 1}, "a/b": 2}, "tag 'a/b'"),
        ("scalars", {"x": np.ones(2)}, r"'x'.*\(2,\)"),
        ("scalars", {"x": "1"}, "'x' must be one real number"),
        ("histograms", {"x": summaries.Histogram([0, 1], [1, 1])}, r"'x' needs n \+ 1"),
        ("histograms", {"x": summaries.Histogram([1, 0], [1])}, "'x' needs ascending"),
        ("histograms", {"x": jax.random.key(0)}, "'x' has dtype key"),
        ("images", {"x": np.ones((2, 8, 8))}, r"'x' has shape \(2, 8, 8\)"),
        ("text", {"x": 1}, "'x' must be a string"),
    ],
)
def test_bad_summaries_are_named(tmp_path, method, tree, message):
    with (
        summaries.Writer(tmp_path) as writer,
        pytest.raises((TypeError, ValueError), match=message),
    ):
        getattr(writer, method)(0, tree)


def test_writing_under_jit_or_after_closing_is_refused():
    with summaries.Writer(None) as writer:
        writer.scalars(0, {"x": 1.0})
        with pytest.raises(TypeError, match="traced values"):
            jax.jit(lambda x: writer.scalars(0, {"x": x}))(1.0)
    with pytest.raises(ValueError, match="closed"):
        writer.scalars(0, {"x": 1.0})


def test_only_the_writer_needs_the_extra(tmp_path):
    script = (
        "import sys; sys.modules.update(tensorboard=None, PIL=None)\n"
        "from kfac_lite import summaries\n"
        f"summaries.Writer({str(tmp_path)!r})"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert "pip install 'kfac-lite[summaries]'" in result.stderr.splitlines()[-1]
