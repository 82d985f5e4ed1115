"""The examples learn, compare optimizers and leave a full record."""

import importlib
import re
import types

import jax
import numpy as np
import pytest
from commands import run
from PIL import Image, ImageColor

from examples import autoencoder, cli, mnist, mnist_data, reports, runs

NAMES = ("kfac", "adam", "sgd")


@pytest.fixture(scope="module")
def compared(tmp_path_factory, tiny):
    """The workdir and results of one command that runs all the optimizers."""
    folder = tmp_path_factory.mktemp("compared")
    flags = [f"--optimizer={','.join(NAMES)}", f"--workdir={folder}"]
    return folder, run(autoencoder, *tiny, *flags, "--config.eval_every=4")


def test_each_optimizer_descends_in_its_own_way(compared):
    first, last = (
        [result.history[row]["train_error"] for result in compared[1].values()]
        for row in (0, -1)
    )
    assert np.less(last, first).all()
    assert len(set(last)) == len(NAMES)


def test_all_start_from_the_same_parameters_and_batch(compared):
    first, *others = (result.history[0]["loss"] for result in compared[1].values())
    assert others == pytest.approx([first, first])


def test_the_table_and_the_plots_show_every_optimizer(compared, table):
    folder, results = compared
    rows = table(folder / "comparison.md")
    assert tuple(rows) == NAMES
    pixels = np.array(Image.open(folder / "comparison.png").convert("RGB"))
    for name in NAMES:
        assert rows[name] == pytest.approx(results[name].history[-1], rel=1e-3)
        drawn = (pixels == ImageColor.getrgb(reports.COLOURS[name])).all(-1)
        assert all(half.any() for half in np.array_split(drawn, 2, axis=1))
    assert np.array(Image.open(folder / "reconstructions.png")).std() > 0


@pytest.mark.parametrize("name", NAMES)
def test_metrics_and_tensorboard_run_from_the_first_step_to_the_last(
    compared, metrics, events, name
):
    folder, results = compared
    rows, board = metrics(folder / name), events(folder / name)
    steps = [1, 4, 6]
    assert rows == results[name].history
    assert [row["step"] for row in rows] == steps
    losses = {event.step: event.value for event in board.Scalars("loss")}
    assert losses == pytest.approx({row["step"]: row["loss"] for row in rows})
    for tag in ("params/Dense_0/kernel", "grads/Dense_0/kernel"):
        found = {e.step: e.histogram_value.num for e in board.Histograms(tag)}
        assert found == dict.fromkeys(steps, 784 * 4)
    assert ("kfac/angle_degrees" in board.Tags()["scalars"]) == (name == "kfac")


def test_compiling_is_not_counted_as_stepping(tiny, monkeypatch):
    clock, compile = [0], jax.stages.Lowered.compile

    def tick():
        clock[0] += 1
        return clock[0]

    def compile_slowly(self):
        clock[0] += 1000
        return compile(self)

    monkeypatch.setattr(runs, "time", types.SimpleNamespace(perf_counter=tick))
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_slowly)
    first, *_, last = run(autoencoder, *tiny, "--optimizer=adam")["adam"].history
    assert last["compile_seconds"] == first["compile_seconds"] >= 1000
    assert 0 < first["seconds"] < last["seconds"] < 1000
    assert last["ms_per_step"] == pytest.approx(1000 * last["seconds"] / 6)


@pytest.fixture
def optimised():
    """Lets XLA optimise, without which a convolution's steps are ten times slower."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def test_kfac_learns_the_bundled_digits(capsys, optimised):
    result = run(mnist, "--steps=60", "--config.batch_size=32")["kfac"]

    shown, progress = capsys.readouterr()
    error = result.history[-1]["test_error_percent"]
    assert error < 20
    assert "from the bundled subset of MNIST" in shown and "60/60" in progress
    assert shown.splitlines()[-1].startswith("Result: optimizer=kfac step=60 ")
    assert f"test_error_percent={error:.4g}" in shown.splitlines()[-1]


def test_the_config_chooses_the_resnet():
    class Shapes:
        optimizer, length, data = "sgd", 1, mnist_data.load(None)
        config = run(mnist, "--config.model=resnet", main=cli.start)
        steps = tuple

        def start(self, init):
            self.params = jax.eval_shape(init).params

        def compile(self, *arguments):
            pass

    mnist.train(found := Shapes())
    assert found.params["Conv_8"]["kernel"].shape == (3, 3, 128, 128)
    model, test = mnist.MODELS["resnet"], found.data["test"]
    scores = mnist.evaluate.eval_shape(model, found.params, test)
    assert scores["test_error_percent"].shape == ()


def test_nnx_learns_or_says_why_it_cannot_run(data_flag):
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError):
        with pytest.raises(SystemExit, match=r"flax\.nnx does not import"):
            importlib.import_module("examples.nnx")
        return
    nnx = importlib.import_module("examples.nnx")
    history = run(nnx, data_flag, "--steps=40")["kfac"].history
    assert history[-1]["test_error_percent"] < 35


def test_a_diverged_run_is_reported_and_still_recorded(tmp_path, tiny, metrics, capsys):
    flags = ["--optimizer=sgd", "--config.learning_rate.sgd=1e38"]
    run(autoencoder, *tiny, *flags, f"--workdir={tmp_path}")
    assert "sgd diverged. Lower --config.learning_rate.sgd" in capsys.readouterr().out
    assert metrics(tmp_path / "sgd")[-1]["loss"] is None
    assert (tmp_path / "comparison.png").exists()


@pytest.mark.parametrize("stats", [None, {"peak_bytes_in_use": 3 * 2**20}])
def test_peak_memory_is_given_where_the_device_reports_it(
    tiny, stats, monkeypatch, capsys
):
    device = types.SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    run(autoencoder, *tiny, "--optimizer=adam")
    found = re.findall("measured peak memory so far (.*)", capsys.readouterr().out)
    assert found == (["3.0 MiB"] if stats else [])


def test_a_donated_argument_is_counted_once_in_the_memory():
    x = jax.ShapeDtypeStruct((1000,), np.float32)
    for donated, size in [((), 8000), (0, 4000)]:
        double = jax.jit(lambda x: 2 * x, donate_argnums=donated)
        assert runs.memory(double.lower(x).compile()) == size
