"""Trains a character-level GPT on a UTF-8 text, then lets it write.

python -m examples.gpt
python -m examples.gpt --text=book.txt --config.dtype=bfloat16 --config.remat
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags
from ml_collections import ConfigDict

import kfac_lite
from examples import _cli, _devices, _experiment, _files, _models, _text_data
from examples._errors import UserError
from examples._trainer import BASELINES, Task
from kfac_lite import accumulators, losses

VALIDATION_WINDOWS = 512  # At most, so that a long text does not slow evaluation.
SAMPLE_LENGTH = 300


def get_config() -> ConfigDict:
    return _cli.config(
        layers=2,
        width=96,
        heads=4,
        context=64,
        dtype="float32",
        remat=False,
        batch_size=32,
        accumulation=1,
        weight_decay=0.01,
        learning_rate={"kfac": 1e-2, "adam": 6e-3, "sgd": 0.2},
    )


def make_model(config: ConfigDict, vocab_size: int) -> _models.GPT:
    _cli.check_choice(
        "--config.dtype", config.dtype, ["float32", "bfloat16", "float16"]
    )
    if config.width % config.heads:
        raise UserError(
            f"--config.width ({config.width}) must be a multiple of "
            f"--config.heads ({config.heads})."
        )
    sizes = {name: config[name] for name in ("context", "layers", "width", "heads")}
    dtype = jnp.dtype(config.dtype)
    return _models.GPT(vocab_size, **sizes, dtype=dtype, remat=config.remat)


def make_task(config: ConfigDict, model: _models.GPT, text: _text_data.Text) -> Task:
    scale_loss = config.dtype == "float16"

    def loss_fn(params: Any, windows: jax.Array) -> jax.Array:
        inputs, labels = windows[:, :-1], windows[:, 1:]
        logits: Any = model.apply({"params": params}, inputs)
        # K-FAC: the loss comes from kfac_lite.losses instead of optax.
        return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def optimizer(name: str, rate: optax.Schedule, example_batch: Any) -> Any:
        decay = {"weight_decay": config.weight_decay, "mask": matrices}
        tx: Any
        if name == "kfac":
            # K-FAC: it takes the loss, and a batch to trace it with.
            tx = kfac_lite.kfac(rate, loss_fn, example_batch, **decay)
        else:
            tx = BASELINES[name](rate, **decay)
        if config.accumulation > 1:
            multi: Any = optax.MultiSteps(tx, config.accumulation)
            # Without this type, a wrapper around it would not pass `batch` on.
            tx = optax.GradientTransformationExtraArgs(multi.init, multi.update)
        if scale_loss:
            # Outermost, as one overflow would stay in MultiSteps' sum for good.
            tx = optax.apply_if_finite(tx, max_consecutive_errors=2**31 - 1)
        return tx

    def windows(tokens: jax.Array, starts: jax.Array) -> jax.Array:
        return tokens[starts[:, None] + jnp.arange(model.context + 1)]

    def sample(data: Any, key: jax.Array, size: int) -> jax.Array:
        starts = jax.random.randint(key, (size,), 0, len(data["train"]) - model.context)
        return windows(data["train"], starts)

    def evaluate(params: Any, data: Any) -> dict[str, jax.Array]:
        last = len(data["validation"]) - model.context
        stride = max(model.context, -(-last // VALIDATION_WINDOWS))
        loss = accumulators.mean_over_chunks(
            lambda starts: loss_fn(params, windows(data["validation"], starts)),
            jnp.arange(0, last, stride),
            chunk_size=config.batch_size // config.accumulation,
        )
        return {"validation_loss": loss}

    return Task(
        name="gpt",
        data={"train": text.train, "validation": text.validation},
        init=lambda key: model.init(key, text.train[None, : model.context])["params"],
        sample=sample,
        loss_fn=loss_fn,
        optimizer=optimizer,
        evaluate=evaluate,
        score="validation_loss",
        accumulation=config.accumulation,
        scale_loss=scale_loss,
    )


def matrices(params: Any) -> Any:
    """Weight decay spares biases and the norms' scales."""
    return jax.tree.map(lambda x: x.ndim > 1, params)


def generate(model: _models.GPT, params: Any, prompt: Any, key: jax.Array) -> jax.Array:
    """Continues `prompt`, which fills the context, by `SAMPLE_LENGTH` tokens."""

    def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits: Any = model.apply({"params": params}, window[None])
        token = jax.random.categorical(key, logits[0, -1] / 0.8).astype(window.dtype)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(extend, prompt, jax.random.split(key, SAMPLE_LENGTH))[1]


def load_text(path: str | None, context: int) -> _text_data.Text:
    text = _text_data.load(path)
    length = len(text.train) + len(text.validation)
    source = "the bundled Shakespeare" if path is None else path
    if len(text.validation) <= context:
        raise UserError(
            f"The text is too short: {source} has {length:,} characters, and a context "
            f"of {context} needs {10 * context + 1:,}, as a tenth is held out. "
            "Give a longer --text or a smaller --config.context."
        )
    _devices.say(
        f"Data: {length:,} characters, {len(text.alphabet):,} distinct, from {source}"
    )
    return text


def main(argv: Sequence[str]) -> _experiment.Results:
    values = flags.FlagValues()
    about = "A UTF-8 file to learn from. Without it, 200 kB of Shakespeare is used."
    flags.DEFINE_string("text", None, about, flag_values=values)
    options = _cli.parse(argv, __doc__, values, get_config(), steps=400)
    config = options.config
    text = load_text(values.text, config.context)
    model = make_model(config, len(text.alphabet))

    def write_samples(results: _experiment.Results, folder: Path | None) -> None:
        prompt, key = text.validation[: model.context], jax.random.key(config.seed)
        write = jax.jit(lambda params: generate(model, params, prompt, key))
        for name, result in results.items():
            sample = "".join(text.alphabet[t] for t in np.asarray(write(result.params)))
            print(f"\nSample after {name}:\n{_text_data.printable(sample)}")
            if folder is not None:
                _files.write_whole(folder / name / "sample.txt", sample.encode())

    return _experiment.run(make_task(config, model, text), options, write_samples)


if __name__ == "__main__":
    with _cli.plain_errors():
        main(sys.argv)
