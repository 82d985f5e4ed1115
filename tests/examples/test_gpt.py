import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run

from examples import cli, gpt, text_data
from kfac_lite.tree import nbytes

pytestmark = pytest.mark.usefixtures("unplotted")
SMALL = {"layers": 1, "width": 16, "heads": 2, "context": 8, "batch_size": 8}
VERSE = "žluťoučký_🐎.\n"


def make_model(**changes):
    return gpt.GPT(65, context=8, layers=1, width=16, heads=2, **changes)


class Stepper:
    """Stands in for a `Run`, to take the example's steps one at a time."""

    def __init__(self, optimizer, **changes):
        flags = [f"--config.{name}={x}" for name, x in (SMALL | changes).items()]
        config = self.config = run(gpt, *flags, main=cli.start)
        self.optimizer, self.length = optimizer, 20
        self.data = {"train": text_data.load(None).train}
        self.split, self.steps = jnp.asarray, tuple
        gpt.train(make_model(dtype=config.dtype, remat=config.remat), self)

    def start(self, init):
        self.state = jax.jit(init)()

    def compile(self, train_step, *arguments):
        self.step = jax.jit(train_step)

    def take(self, count):
        for _ in range(count):
            self.state, trace = self.step(self.state, self.data["train"])
        return trace


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def test_with_every_option_on_it_learns_a_text_and_recites_it(
    tmp_path, metrics, events, capsys
):
    (tmp_path / "verse.txt").write_text(VERSE * 50, encoding="utf-8")
    config = {**SMALL, "dtype": "float16", "remat": True, "accumulation": 2}
    flags = [f"--config.{name}={value}" for name, value in config.items()]
    flags += [f"--text={tmp_path / 'verse.txt'}", f"--workdir={tmp_path}"]

    result = run(gpt, "--steps=150", *flags)["kfac"]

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
    model = gpt.GPT(vocab_size=5, context=4, layers=1, width=8, heads=2)
    tokens = jnp.array([[1, 2, 3, 4], [1, 2, 0, 0]])
    (a, b), _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(a[:2], b[:2], atol=1e-6)
    assert not np.allclose(a[2], b[2])


@pytest.fixture(scope="module")
def plain():
    return Stepper("sgd").take(1)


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
    def activations(model):
        def kept_for_backward(params):
            loss_fn = functools.partial(gpt.cross_entropy, model)
            return jax.vjp(lambda p: loss_fn(p, jnp.zeros((512, 9), int)), params)[1]

        return nbytes(jax.eval_shape(kept_for_backward, plain.grads))

    found, expected = Stepper("sgd", **change).take(1).grads, plain.grads

    error = np.linalg.norm(flat(found) - flat(expected))
    assert least <= error / np.linalg.norm(flat(expected)) < most
    assert activations(make_model(**change)) < 0.9 * activations(make_model())


def test_accumulation_makes_one_update_from_the_mean_gradient(plain):
    stepper = Stepper("sgd", batch_size=16, accumulation=2, weight_decay=0.5)
    first, params = stepper.take(1), stepper.state.params
    second = stepper.take(1)

    assert not flat(first.updates).any()
    np.testing.assert_allclose(flat(first.grads), flat(plain.grads), atol=1e-6)
    # Nesterov's first step is 1.9 gradients, and the warm-up starts at half the rate.
    rate = stepper.config.learning_rate.sgd / 2
    decay = jax.tree.map(lambda x: 0.5 * x * (x.ndim == 2), params)
    step = 1.9 * (flat(first.grads) + flat(second.grads)) / 2 + flat(decay)
    np.testing.assert_allclose(flat(second.updates), -rate * step, atol=1e-6)


def test_an_overflow_skips_the_batch_and_halves_the_loss_scale():
    stepper = Stepper("adam", dtype="float16", accumulation=2)
    state, start = stepper.state, flat(stepper.state.params)
    huge = state.loss_scale.replace(scale=0 * state.loss_scale.scale + 2**30)
    stepper.state = state._replace(loss_scale=huge)

    stepper.take(2)
    assert stepper.state.loss_scale.scale == 2**28
    np.testing.assert_array_equal(flat(stepper.state.params), start)

    stepper.take(20)
    assert 0 < abs(flat(stepper.state.params) - start).max() < 1
