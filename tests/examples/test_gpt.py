import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import _memory, _models, _text_data, gpt
from examples._trainer import Trainer

SMALL = {"layers": 1, "width": 16, "heads": 2, "context": 8, "batch_size": 8}
VERSE = "žluťoučký_🐎.\n"


def make_trainer(name, **changes):
    config, text = gpt.get_config(), _text_data.load(None)
    config.update({**SMALL, **changes})
    task = gpt.make_task(config, gpt.make_model(config, len(text.alphabet)), text)
    return Trainer(task, name, config, 20, jax.devices()[:1])


def take_steps(trainer, state, count):
    data = trainer.replicate(trainer.task.data)
    for _ in range(count):
        state, trace = trainer.step(state, data)
    return state, trace


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def test_with_every_option_on_it_learns_a_text_and_recites_it(
    tmp_path, metrics, events, capsys
):
    (tmp_path / "verse.txt").write_text(VERSE * 50, encoding="utf-8")
    config = {**SMALL, "dtype": "float16", "remat": True, "accumulation": 2}
    flags = [f"--config.{name}={value}" for name, value in config.items()]
    flags += [f"--text={tmp_path / 'verse.txt'}", f"--workdir={tmp_path}"]

    result = gpt.main(["gpt", "--steps=200", *flags])["kfac"]

    shown, folder = capsys.readouterr().out, tmp_path / "kfac"
    assert f"Model: {flat(result.params).size:,} parameters" in shown
    assert "estimated memory" in shown
    rows = metrics(folder)
    assert rows[0]["validation_loss"] > 2 and rows[-1]["validation_loss"] < 0.2
    assert rows[-1]["loss_scale"] > 1
    sample = (folder / "sample.txt").read_text(encoding="utf-8")
    assert VERSE in sample and sample in shown
    assert events(folder).Scalars("grads/head/kernel/norm")[-1].value > 0


def test_a_prediction_cannot_see_later_characters():
    model = _models.GPT(vocab_size=5, context=4, layers=1, width=8, heads=2)
    tokens = jnp.array([[1, 2, 3, 4], [1, 2, 0, 0]])
    (a, b), _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(a[:2], b[:2], atol=1e-6)
    assert not np.allclose(a[2], b[2])


@pytest.fixture(scope="module")
def plain():
    trainer = make_trainer("sgd")
    return take_steps(trainer, trainer.init(), 1)[1]


@pytest.mark.parametrize(
    ("change", "least", "most"),
    [
        ({"remat": True}, 0, 1e-5),
        ({"dtype": "bfloat16"}, 1e-4, 0.05),
        ({"dtype": "float16"}, 1e-5, 0.01),
    ],
)
def test_saving_memory_changes_the_gradient_by_rounding_alone(
    plain, change, least, most
):
    def activations(trainer):
        return float(
            re.search(r"activations ([\d.]+)", _memory.estimate(trainer, 1))[1]
        )

    trainer = make_trainer("sgd", **change)
    found, expected = take_steps(trainer, trainer.init(), 1)[1].grads, plain.grads

    error = np.linalg.norm(flat(found) - flat(expected))
    assert least <= error / np.linalg.norm(flat(expected)) < most
    saving, full = (make_trainer("sgd", batch_size=512, **x) for x in (change, {}))
    assert activations(saving) < 0.9 * activations(full)


def test_accumulation_makes_one_update_from_the_mean_gradient(plain):
    trainer = make_trainer("sgd", batch_size=16, accumulation=2, weight_decay=0.5)
    state, first = take_steps(trainer, trainer.init(), 1)
    params = jax.device_get(state.params)
    _, second = take_steps(trainer, state, 1)

    assert not flat(first.updates).any()
    np.testing.assert_allclose(flat(first.grads), flat(plain.grads), atol=1e-6)
    # Nesterov's first step is 1.9 gradients, and the warm-up starts at half the rate.
    rate = gpt.get_config().learning_rate.sgd / 2
    decay = jax.tree.map(lambda x: 0.5 * x * (x.ndim == 2), params)
    step = 1.9 * (flat(first.grads) + flat(second.grads)) / 2 + flat(decay)
    np.testing.assert_allclose(flat(second.updates), -rate * step, atol=1e-6)


def test_an_overflow_skips_the_batch_and_halves_the_loss_scale():
    trainer = make_trainer("adam", dtype="float16", accumulation=2)
    state = trainer.init()
    start = flat(state.params)
    huge = state.loss_scale.replace(scale=trainer.replicate(jnp.float32(2**30)))

    state, _ = take_steps(trainer, state._replace(loss_scale=huge), 2)
    assert state.loss_scale.scale == 2**28
    np.testing.assert_array_equal(flat(state.params), start)

    state, _ = take_steps(trainer, state, 20)
    assert 0 < abs(flat(state.params) - start).max() < 1


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (None, None),
        ({"peak_bytes_in_use": 3 * 2**20}, "measured peak memory so far 3.0 MiB"),
    ],
)
def test_peak_memory_is_given_where_the_device_reports_it(report, expected):
    assert _memory.peak(types.SimpleNamespace(memory_stats=lambda: report)) == expected
