"""Trains a character-level GPT on a text, then lets it write.

python -m examples.gpt
python -m examples.gpt --text=book.txt --config.dtype=bfloat16 --config.remat
"""

import functools
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from absl import flags
from flax.training.dynamic_scale import DynamicScale
from jax import Array

import kfac_lite
from examples import cli, devices, files, runs, text_data
from examples.errors import UserError
from kfac_lite import accumulators, baselines, losses

VALIDATION_WINDOWS = 512  # At most, so that a long text does not slow evaluation.
SAMPLE_LENGTH = 300


class Block(nn.Module):
    """Causal self-attention and an MLP, each behind a LayerNorm."""

    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, time, width = x.shape
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        y = nn.LayerNorm(dtype=self.dtype, name="attention_norm")(x)
        q, k, v = (
            dense(width, name=name)(y).reshape(batch, time, self.heads, -1)
            for name in ("query", "key", "value")
        )
        causal = jnp.tri(time, dtype=bool)
        y = nn.dot_product_attention(q, k, v, mask=causal, force_fp32_for_softmax=True)
        x = x + dense(width, name="out")(y.reshape(x.shape))
        y = nn.LayerNorm(dtype=self.dtype, name="mlp_norm")(x)
        return x + dense(width, name="down")(nn.gelu(dense(4 * width, name="up")(y)))


class GPT(nn.Module):
    """A decoder-only transformer: `(batch, time)` tokens to float32 logits."""

    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    dtype: Any = jnp.float32  # Of the computation. The parameters stay in float32.
    remat: bool = False  # Whether the backward pass recomputes the activations.
    tied: bool = False  # Whether the table of tokens is the head as well.

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        words = nn.Embed(self.vocab_size, self.width, dtype=self.dtype, name="tokens")
        places = nn.Embed(self.context, self.width, dtype=self.dtype, name="positions")
        x = words(tokens) + places(jnp.arange(tokens.shape[1]))
        block = nn.remat(Block) if self.remat else Block
        for layer in range(self.layers):
            x = block(self.heads, self.dtype, name=f"block_{layer}")(x)
        x = nn.LayerNorm(dtype=self.dtype, name="final_norm")(x)
        head = nn.Dense(self.vocab_size, dtype=self.dtype, name="head")
        return (words.attend(x) if self.tied else head(x)).astype(jnp.float32)


def cross_entropy(model: Any, params: Any, windows: Array) -> Array:
    logits, labels = model.apply({"params": params}, windows[:, :-1]), windows[:, 1:]
    # K-FAC: the loss comes from kfac_lite.losses instead of optax.
    return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit(static_argnames=("model", "size"))
def evaluate(model: GPT, params: Any, tokens: Array, size: int) -> dict[str, Array]:
    last = len(tokens) - model.context
    starts = jnp.arange(0, last, max(model.context, -(-last // VALIDATION_WINDOWS)))
    windows = tokens[starts[:, None] + jnp.arange(model.context + 1)]
    loss_fn = functools.partial(cross_entropy, model, params)
    return {"validation_loss": accumulators.mean_over_chunks(loss_fn, windows, size)}


def make_optimizer(run: runs.Run, loss_fn: Any, example_batch: Any) -> Any:
    config = run.config
    peak = config.learning_rate[run.optimizer]
    rate = baselines.warmup_cosine(peak, run.length, floor=0.01)
    # Weight decay spares biases and the norms' scales.
    matrices = functools.partial(jax.tree.map, lambda x: x.ndim > 1)
    decay = {"weight_decay": config.weight_decay, "mask": matrices}
    if run.optimizer == "kfac":
        # K-FAC: it takes the loss, and a batch to trace it with.
        tx = kfac_lite.kfac(rate, loss_fn, example_batch, **decay)
    else:
        tx = getattr(baselines, run.optimizer)(rate, **decay)
    if config.accumulation > 1:
        multi: Any = optax.MultiSteps(tx, config.accumulation)
        # Without this type, a wrapper around it would not pass `batch` on.
        tx = optax.GradientTransformationExtraArgs(multi.init, multi.update)
    if config.dtype == "float16":
        # Outermost, as one overflow would stay in MultiSteps' sum for good.
        tx = optax.apply_if_finite(tx, max_consecutive_errors=2**31 - 1)
    return tx


def train(model: GPT, run: runs.Run) -> None:
    config, data = run.config, run.data
    init_key, batch_key = jax.random.split(jax.random.key(config.seed))
    loss_fn = functools.partial(cross_entropy, model)
    size = config.batch_size // config.accumulation

    def sample(tokens: Array, number: Any) -> Array:
        key = jax.random.fold_in(batch_key, number)
        starts = jax.random.randint(key, (size, 1), 0, len(tokens) - model.context)
        return tokens[starts + jnp.arange(model.context + 1)]

    tx = make_optimizer(run, loss_fn, jax.eval_shape(sample, data["train"], 0))

    def init() -> runs.State:
        params = model.init(init_key, jnp.zeros((1, model.context), int))["params"]
        scale = DynamicScale() if config.dtype == "float16" else None
        return runs.State(jnp.int32(0), params, tx.init(params), scale)

    def train_step(state: runs.State, tokens: Array) -> tuple[runs.State, runs.Trace]:
        number, params, opt_state, scale = state
        batch = run.split(sample(tokens, number))
        if scale is None:
            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        else:
            scale, _, loss, grads = scale.value_and_grad(loss_fn)(params, batch)
        # K-FAC: it measures the curvature on `batch=`, which the others ignore.
        updates, opt_state = tx.update(grads, opt_state, params, batch=batch)
        params = optax.apply_updates(params, updates)
        trace = runs.Trace({"loss": loss}, grads, updates)
        return runs.State(number + 1, params, opt_state, scale), trace

    state = run.start(init)
    step = run.compile(train_step, state, data["train"])
    for _ in run.steps():
        for _ in range(config.accumulation):
            state, trace = step(state, data["train"])
            run.add(trace)
        if run.is_due:
            scores = evaluate(model, state.params, data["validation"], size)
            if state.loss_scale is not None:
                scores["loss_scale"] = state.loss_scale.scale
            run.log(state, scores)


@jax.jit(static_argnames="model")
def generate(model: Any, params: Any, prompt: Any, key: Array) -> Array:
    """Continues `prompt`, which fills the context, by `SAMPLE_LENGTH` tokens."""

    def extend(window: Array, key: Array) -> tuple[Array, Array]:
        logits = model.apply({"params": params}, window[None])
        token = jax.random.categorical(key, logits[0, -1] / 0.8).astype(window.dtype)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(extend, prompt, jax.random.split(key, SAMPLE_LENGTH))[1]


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would otherwise obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: ascii(m[0])[1:-1], text)


def define_flags() -> None:
    config = cli.config(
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
    cli.define_flags(config, steps=400)
    flags.DEFINE_string("text", None, "A text file, in place of 200 kB of Shakespeare.")


def main() -> dict[str, runs.Run]:
    config = cli.start(dtype=["float32", "bfloat16", "float16"])
    if config.width % config.heads:
        raise UserError(
            f"--config.width ({config.width}) must be a multiple of "
            f"--config.heads ({config.heads})."
        )
    train_tokens, validation, alphabet = text_data.load(flags.FLAGS.text)
    length = len(train_tokens) + len(validation)
    source = flags.FLAGS.text or "the bundled Shakespeare"
    if len(validation) <= config.context:
        raise UserError(
            f"The text is too short: {source} has {length:,} characters, and a context "
            f"of {config.context} needs {10 * config.context + 1:,}, as a tenth is "
            "held out. Give a longer --text or a smaller --config.context."
        )
    devices.say(f"Data: {length:,} characters, {len(alphabet)} distinct, from {source}")
    names = "context", "layers", "width", "heads", "dtype", "remat"
    model = GPT(len(alphabet), **{name: config[name] for name in names})

    def write(finished: dict[str, runs.Run], folder: Path | None) -> None:
        prompt, key = validation[: model.context], jax.random.key(config.seed)
        for name, run in finished.items():
            tokens = generate(model, run.params, prompt, key).tolist()
            sample = "".join(alphabet[token] for token in tokens)
            print(f"\nSample after {name}:\n{printable(sample)}")
            if folder is not None:
                files.write_whole(folder / name / "sample.txt", sample.encode())

    data = {"train": train_tokens, "validation": validation}
    plotted = "loss", "validation_loss"
    return runs.compare("gpt", functools.partial(train, model), data, plotted, write)


if __name__ == "__main__":
    cli.run(define_flags, main)
