import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import assert_close, dense_hessian, normal

import kfac_lite
from kfac_lite import losses

Z = np.asarray(normal(4, 3))
SOFT = np.asarray(jax.nn.softmax(normal(4, 3, seed=1)))
CALLS = [
    ("softmax_cross_entropy", (SOFT,), {}),
    ("softmax_cross_entropy", (2 * SOFT,), {"axis": 0}),
    ("softmax_cross_entropy", (SOFT,), {"where": SOFT > 0.15}),
    ("softmax_cross_entropy_with_integer_labels", (np.array([0, 2, 1, 1]),), {}),
    ("softmax_cross_entropy_with_integer_labels", (np.array([0, 3, 1]),), {"axis": 0}),
    ("sigmoid_binary_cross_entropy", (SOFT,), {}),
    ("l2_loss", (SOFT,), {}),
    ("l2_loss", (), {}),
    ("squared_error", (SOFT,), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_a_twin_has_optax_values_gradients_and_curvature(name, args, kwargs):
    ours, theirs = getattr(losses, name), getattr(optax.losses, name)
    assert [*inspect.signature(ours).parameters] == [
        *inspect.signature(theirs).parameters
    ]

    def total(function):
        return lambda z, batch=None: function(z, *args, **kwargs).mean()

    z, v = jnp.asarray(Z), normal(4, 3, seed=2)
    np.testing.assert_allclose(
        ours(z, *args, **kwargs), theirs(z, *args, **kwargs), 1e-6
    )
    assert_close(jax.grad(total(ours))(z), jax.grad(total(theirs))(z), 1e-6)
    want = dense_hessian(total(theirs), z) @ v.ravel()
    assert_close(kfac_lite.ggn_vector_product(total(ours), z, (), v), want)
