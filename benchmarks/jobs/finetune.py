"""MiniLM-L6 with LoRA and a new head, learning who speaks each line of Shakespeare."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.jobs import _data
from benchmarks.jobs.job import FROZEN, Job, Paths, half_precision, mean_in_chunks
from examples import labelled_text, minilm

LENGTH, BATCH = 32, 16


def untrained(width: int = 64) -> tuple[minilm.Weights, minilm.Tokenize]:
    """A random encoder of one layer that reads bytes, for lack of the download."""
    layer = "encoder.layer.0"
    kernels = {f"{layer}.attention.self.{x}": (1, 1) for x in ("query", "key", "value")}
    kernels[f"{layer}.attention.output.dense"] = 1, 1
    kernels |= {f"{layer}.intermediate.dense": (2, 1), f"{layer}.output.dense": (1, 2)}
    rng, weights = np.random.default_rng(0), {}
    for name, (m, n) in kernels.items():
        weights[f"{name}.weight"] = rng.normal(size=(m * width, n * width)) / width**0.5
        weights[f"{name}.bias"] = np.zeros(m * width)
    for name in ("word", "position", "token_type"):
        weights[f"embeddings.{name}_embeddings.weight"] = rng.normal(size=(256, width))
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights[f"{name}.LayerNorm.weight"] = np.ones(width)
        weights[f"{name}.LayerNorm.bias"] = np.zeros(width)

    def tokenize(texts: Any) -> np.ndarray:
        return np.array([[*x.encode()[:LENGTH].ljust(LENGTH, b"\0")] for x in texts])

    return {k: jnp.asarray(x, jnp.float32) for k, x in weights.items()}, tokenize


def load(size: str, paths: Paths) -> Job:
    folder = _data.league_file(size, paths, "minilm")
    weights, tokenize = minilm.load(folder) if size == "full" else untrained()
    lines = labelled_text.speakers(paths.text, 32 if size == "full" else 6)
    columns = tokenize(lines.texts)[:, :LENGTH].astype(np.int32), lines.labels
    train, test = (tuple(x[rows] for x in columns) for rows in lines.split())

    def entropies(losses: Any, params: Any, batch: Any) -> Array:
        tokens, labels = batch["rows"]
        logits = minilm.classify(params | batch[FROZEN], tokens, half_precision())
        return losses.softmax_cross_entropy_with_integer_labels(logits, labels)

    def sample(data: Any, key: Array, step: Array) -> Any:
        return {"rows": _data.draw(data["train"], key, BATCH), FROZEN: data[FROZEN]}

    def score(params: Any, data: Any) -> Array:
        def each(rows: Array) -> Array:
            batch = {"rows": _data.take(data["test"], rows), FROZEN: data[FROZEN]}
            return entropies(optax.losses, params, batch)

        return mean_in_chunks(each, len(test[1]), BATCH)

    return Job(
        metric="test loss",
        source=f"{len(lines.texts):,} pairs of lines by {len(lines.classes)} speakers",
        data={"train": train, "test": test, FROZEN: {"encoder": weights}},
        init=lambda key: minilm.new_parts(weights, key, len(lines.classes), 8),
        sample=sample,
        loss=lambda *arguments: entropies(*arguments).mean(),
        score=score,
        steps=300 if size == "full" else 100,
        rate=2e-3,
        weight_decay=0.01,
        clip=1.0,
        edges=("head",),
    )
