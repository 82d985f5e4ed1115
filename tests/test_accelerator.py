"""Runs on a CPU the code that an accelerator would run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_steps import DefaultRule
from toys import assert_close, normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._blocks.base import Factor, second_moment
from kfac_lite._kfac import stacks


@pytest.mark.parametrize("accelerator", [False, True])
def test_the_default_in_half_precision_follows_its_formula(monkeypatch, accelerator):
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, default, **_: default(*args)
    )
    monkeypatch.setattr(stacks, "_on_an_accelerator", lambda: accelerator)
    x, mixing = normal(400, 12) * np.arange(1, 13) / 9, normal(20, 20, seed=1) / 4
    params = {"a": normal(12, 20), "b": normal(12, 20, seed=2), "head": normal(20, 20)}
    params["c"] = normal(12, 40, seed=3)

    def rest(y, head):
        return jax.nn.standardize(jnp.tanh(y / 4)) @ head @ mixing

    def outputs(p):
        return x @ p["a"] + jnp.sin(x) @ p["b"] + (x @ p["c"])[:, :20] / 9

    def loss_fn(p, _):
        return losses.l2_loss(rest(outputs(p), p["head"]) - 1).mean()

    tx = kfac_lite.scale_by_kfac(loss_fn, (), estimator="per_class")
    grads = jax.jit(jax.grad(loss_fn))(params, ())
    step, _ = tx.update(grads, tx.init(params), params, batch=())
    jacobians = jax.vmap(jax.jacobian(rest), (0, None))(outputs(params), params["head"])
    g = np.einsum("rzi,rzj->ij", jacobians, jacobians)
    for name, rows in [("a", np.asarray(x)), ("b", np.sin(x))]:
        want = DefaultRule(rows.T @ rows, g, True).step(grads[name], params[name])
        assert_close(step[name], want, 0.05)


@pytest.mark.parametrize("width", [None, 8])
def test_rows_in_bfloat16_are_summed_exactly(width):
    rows = (normal(2, 300, 16) + 3).astype(jnp.bfloat16)
    factor = Factor("A", 16, False, width)
    got = jax.jit(lambda x: second_moment(x, factor, jnp.float32, None))(rows)
    want = np.einsum("sri,srj->sij", np.float64(rows), np.float64(rows))
    if width:
        want = np.stack([want[:, :8, :8], want[:, 8:, 8:]], 1)
    assert got.dtype == jnp.float32
    assert_close(got, want, 1e-6)
