import gc

import jax
import pytest

# JAX's caches hold millions of objects, which each full collection would visit.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def frozen_heap():
    """Hides what earlier tests left from the collections that JAX's leak checker makes,
    and from the one at exit."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def nnx():
    """Flax's NNX, which does not import with every version of JAX."""
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import with jax {jax.__version__}: {error}")
    return nnx
