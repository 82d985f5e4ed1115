import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from examples import mnist_data, reports, runs


@pytest.fixture(scope="module", autouse=True)
def shared_compilations(tmp_path_factory):
    """Lets runs of the same model, in any process, compile it once."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    yield {name.upper(): str(value) for name, value in settings.items()}
    apply(before)


@pytest.fixture(scope="module")
def unplotted():
    """Leaves out the comparison's plot, for tests that never look at it."""
    with mock.patch.object(reports, "plot"):
        yield


@pytest.fixture
def unlogged(monkeypatch):
    """Leaves out TensorBoard's summaries, which compile for each shape of tensor."""
    monkeypatch.setattr(runs.Run, "_write_events", lambda *_: None)


@pytest.fixture(scope="session")
def idx():
    """Encodes an array as the bytes of an IDX file."""

    def encode(array):
        sizes = b"".join(size.to_bytes(4, "big") for size in np.shape(array))
        return bytes([0, 0, 8, np.ndim(array)]) + sizes + np.uint8(array).tobytes()

    return encode


@pytest.fixture(scope="session")
def few_digits():
    """A few hundred real digits, by file name."""
    data = mnist_data.load(None)
    arrays = [x[:400] for x in data["train"]] + [x[:100] for x in data["test"]]
    return dict(zip(mnist_data.MD5, arrays))


@pytest.fixture(scope="session")
def data_flag(tmp_path_factory, few_digits, idx):
    folder = tmp_path_factory.mktemp("digits")
    for name, array in few_digits.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    return f"--data_dir={folder}"


@pytest.fixture(scope="session")
def tiny(data_flag):
    """The flags for a very small autoencoder."""
    sizes = ["--config.widths=4", "--config.batch_size=16", "--config.eval_every=2"]
    return [data_flag, "--steps=6", *sizes]


@pytest.fixture(scope="session")
def metrics():
    def read(folder):
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    return read


@pytest.fixture(scope="session")
def table():
    """Reads a Markdown table as {row: {column: number}}."""

    def read(path):
        lines = path.read_text().splitlines()
        head, _, *rows = ([c.strip() for c in x.split("|")[1:-1]] for x in lines)
        return {row[0]: dict(zip(head[1:], map(float, row[1:]))) for row in rows}

    return read


@pytest.fixture(scope="session")
def events():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read(folder):
        return EventAccumulator(str(folder / "tensorboard"), {"histograms": 0}).Reload()

    return read


@pytest.fixture
def launch(shared_compilations):
    """Starts `python -m examples.NAME`, compiling as the tests' own process does."""
    processes = []

    def start(name, *flags, **environment):
        settings = {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(jax.device_count()),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
            **shared_compilations,
        }
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", f"examples.{name}", *flags],
                cwd=Path(__file__).parents[2],
                env={**os.environ, **settings, **environment},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
