"""The names and shapes in a stored state, for layers too large to store in a test.

They depend on how layers are named, stacked and padded. A checkpoint opens only while
all of that stays as it was.
"""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import toys
from flax import serialization, traverse_util

STORED = Path(__file__).parent / "state_format_1" / "layouts.json"
BATCH = jnp.zeros((4, 6), jnp.int32)


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(70, 12)(tokens))
        x = nn.Conv(12, (3,), feature_group_count=2)(nn.Conv(12, (3,))(x))
        # This convolution's factors have the shapes of the attention's.
        x = nn.Conv(12, (1,))(nn.MultiHeadAttention(2)(x)).mean(1)
        # Unpadded, padded to 32, padded to 8, and past `max_factor_size`.
        for width in (29, 30, 66, 500, 4100, 5):
            x = nn.Dense(width)(nn.tanh(x))
        return x


def loss_at(level):
    entropy = toys.losses_at(level).softmax_cross_entropy_with_integer_labels
    return lambda params, x: entropy(Model().apply(params, x), x[:, 0]).mean()


def layout(name):
    """Returns the type and shape of each array in the state, by its stored path."""
    params = jax.eval_shape(Model().init, jax.random.key(0), BATCH)
    tx = toys.variant(*toys.STORED_KINDS[name], loss_at, BATCH)
    state = jax.eval_shape(tx.init, params)
    arrays = traverse_util.flatten_dict(serialization.to_state_dict(state), sep=" ")
    return {path: f"{x.dtype}{list(x.shape)}" for path, x in arrays.items()}


@pytest.mark.parametrize("name", toys.STORED_KINDS)
def test_the_layout_is_that_of_format_1(name):
    assert layout(name) == json.loads(STORED.read_text())[name]
