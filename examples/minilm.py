"""MiniLM-L6, a six-layer BERT, as plain functions of its safetensors weights.

The model is sentence-transformers/all-MiniLM-L6-v2 (Wang et al., 2020; Reimers and
Gurevych, 2019), under Apache-2.0. Nothing here knows about K-FAC.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from examples.errors import UserError

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("model.safetensors", "tokenizer.json")
LONGEST = 128  # The tokenizer cuts a text off here.
_HEAD_WIDTH = 32
_ADAPTED = ("query", "value", "intermediate.dense", "output.dense")

# Every 64th entry of these sentences' embeddings, from PyTorch and Transformers 5.27.
REFERENCE = {
    "Natural gradients descend quickly.": (
        (-0.26216, 0.48505, 0.19122, -0.15839, -0.26968, -0.14193)
    ),
    "To be, or not to be, that is the question: café №1!": (
        (0.28282, 0.12639, -0.00814, 0.05056, -0.08508, -0.01909)
    ),
}

Weights = dict[str, Array]
Tokenize = Callable[[Sequence[str]], np.ndarray]


def load(model_dir: str | Path | None) -> tuple[Weights, Tokenize]:
    """Returns the checked weights and a tokenizer, from a folder or Hugging Face."""
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    if model_dir is None:
        paths = [_download(name) for name in FILES]
    else:
        paths = [str(Path(model_dir).expanduser() / name) for name in FILES]
    try:
        weights = {
            name: jnp.asarray(x, jnp.float32)
            for name, x in load_file(paths[0]).items()
            if name.endswith(("weight", "bias")) and not name.startswith("pooler")
        }
        tokenizer: Any = Tokenizer.from_file(paths[1]).compile()
    except Exception as error:  # Both libraries raise errors of their own.
        raise UserError(
            f"Cannot read the model in {Path(paths[0]).parent}: {error}\nThat folder "
            f"needs {' and '.join(FILES)} from https://huggingface.co/{NAME}."
        ) from error

    def tokenize(texts: Sequence[str]) -> np.ndarray:
        return np.array([x.ids for x in tokenizer.encode_batch(list(texts))], np.int32)

    check(weights, tokenize)
    return weights, tokenize


def check(weights: Weights, tokenize: Tokenize) -> None:
    """Compares this implementation's outputs with those of the original model."""
    try:
        with jax.default_matmul_precision("highest"):
            found = jax.jit(embed)(weights, tokenize(list(REFERENCE))[:, :24])[:, ::64]
        error = np.abs(found - np.array(list(REFERENCE.values()))).max()
    except (KeyError, TypeError, ValueError):
        error = np.inf
    if not error < 1e-3:
        raise UserError(
            f"These weights do not give the outputs of {NAME}: they are off by "
            f"{error:.2g}. Download that model again."
        )


def embed(
    weights: Weights, tokens: Array, adapters: Any = None, dtype: Any = jnp.float32
) -> Array:
    """Maps `(batch, time)` tokens, padded with 0, to the mean of their last states."""

    def dense(name: str, x: Array) -> Array:
        y = x @ weights[f"{name}.weight"].T.astype(dtype)
        y += weights[f"{name}.bias"].astype(dtype)
        if adapter := (adapters or {}).get(name):
            y += x @ adapter["down"].astype(dtype) @ adapter["up"].astype(dtype)
        return y

    def norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-12)
        x = x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]
        return x.astype(dtype)

    present, by_head = tokens != 0, (*tokens.shape, -1, _HEAD_WIDTH)
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = norm("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
    for index in range(sum(name.endswith("query.bias") for name in weights)):
        layer = f"encoder.layer.{index}"
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).reshape(by_head)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(q, k, v, mask=present[:, None, None])
        y = dense(f"{layer}.attention.output.dense", y.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x + y)
        y = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", y))
    return x.astype(jnp.float32).mean(1, where=present[..., None])


def new_parts(weights: Weights, key: Array, classes: int, rank: int | None) -> Any:
    """Returns a new "head" and, given a rank, LoRA's "adapters" (Hu et al., 2021)."""
    width = len(weights["embeddings.LayerNorm.bias"])
    head = {"kernel": jnp.zeros((width, classes)), "bias": jnp.zeros(classes)}
    if rank is None:
        return {"head": head}
    names = [name.removesuffix(".weight") for name in sorted(weights)]
    names = [name for name in names if name.endswith(_ADAPTED)]
    adapters = {}
    for name, own_key in zip(names, jax.random.split(key, len(names))):
        outputs, inputs = weights[f"{name}.weight"].shape
        down = jax.random.normal(own_key, (inputs, rank)) / inputs**0.5
        adapters[name] = {"down": down, "up": jnp.zeros((rank, outputs))}
    return {"head": head, "adapters": adapters}


def classify(params: Any, tokens: Array, dtype: Any = jnp.float32) -> Array:
    """Returns logits. `params` has the "encoder" and the `new_parts`."""
    x = embed(params["encoder"], tokens, params.get("adapters"), dtype)
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def _download(name: str) -> str:
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(NAME, name)
    except Exception as error:  # The hub's errors have no common base.
        raise UserError(
            f"Cannot download {name} of {NAME}: {str(error).splitlines()[0]}\nCheck "
            f"the network, or put {' and '.join(FILES)} from "
            f"https://huggingface.co/{NAME} in a folder, and name it in --model_dir."
        ) from error
