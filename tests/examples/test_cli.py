import importlib.util

import pytest
from commands import run

from examples import autoencoder, gpt, mnist
from examples.errors import UserError


@pytest.mark.parametrize(
    ("example", "flags", "message"),
    [
        (mnist, "--optimizer=kfac,adm", "'adm'.*Use kfac, adam, sgd"),
        (mnist, "--optimizer=", "--optimizer=.*Use kfac"),
        (mnist, "--steps=0", "--steps"),
        (mnist, "--stpes=3", "stpes"),
        (mnist, "adam", "Unexpected argument 'adam'"),
        (mnist, "--config.model=vgg", "'vgg'. Use convnet, resnet"),
        (mnist, "--config.batchsize=3", "batchsize.*--config.batch_size"),
        (mnist, "--config.batch_size=many", "batch_size"),
        (mnist, "--config.batch_size=0", "batch_size must be a positive"),
        (mnist, "--config.learning_rate=0.1", "--config.learning_rate.kfac"),
        (mnist, "--config.learning_rate.adam=nan", "adam must be a positive"),
        (mnist, "--config.seed=-1", "seed must be at least 0"),
        (mnist, "--config=mine.py", "--config"),
        (mnist, "--all_devices --config.batch_size=50", "8 devices.*batch_size=56"),
        (autoencoder, "--config.widths=8,0", "widths must be positive integers"),
        (autoencoder, "--config.widths=wide", "widths"),
        (gpt, "--config.dtype=int8", "'int8'. Use float32"),
        (gpt, "--config.heads=5", "multiple of --config.heads"),
        (gpt, "--config.accumulation=3", "3 micro-batches.*batch_size=33"),
    ],
)
def test_a_mistake_is_explained_before_any_file_is_made(
    tmp_path, example, flags, message
):
    with pytest.raises(UserError, match=f"(?s){message}"):
        run(example, f"--workdir={tmp_path / 'run'}", *flags.split())
    assert not list(tmp_path.iterdir())


def test_a_mistake_ends_the_program_without_a_traceback(launch, tmp_path):
    process = launch("mnist", f"--data_dir={tmp_path}")
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "train-images-idx3-ubyte is missing" in errors
    assert "Traceback" not in errors


def test_help_lists_flags_and_config_fields(launch):
    shown, _ = launch("gpt", "--help").communicate()
    for text in ("character-level", "--text", "--workdir", "--config", "kfac: 0.01"):
        assert text in shown


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"tqdm.*pip install -e '.\[examples\]'"):
        run(mnist)
