"""Runs on a CPU the code that an accelerator would run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from toys import assert_close, normal

import kfac_lite
from kfac_lite import losses
from kfac_lite._blocks.base import Factor, second_moment
from benchmarks.peers import _sharing


@pytest.mark.parametrize(("cost", "calls"), [(2**30, 1), (20_000, 2), (-1e9, 4)])
def test_stacks_that_share_a_call_get_their_own_results(monkeypatch, cost, calls):
    monkeypatch.setattr(_sharing, "LAUNCH_COST", cost)
    shapes = [(2, 3, 7), (1, 40, 33), (3, 5, 5), (1, 9, 2)]
    stacks, seen = [normal(*shape) for shape in shapes], []

    def cube(x):
        seen.append(x.shape)
        return x @ x.mT @ x

    for x, got in zip(stacks, _sharing.share_calls(cube, stacks), strict=True):
        assert_close(got, np.einsum("sij,skj,skl->sil", x, x, x), 1e-5)
    assert len(seen) == calls


def test_only_small_stacks_share_a_call():
    shapes = [(12, 512, 1408), (6, 1408, 512), (2, 576, 64), (1, 30, 20)]
    assert sorted(_sharing._plan_calls(shapes)) == [[0], [1], [2, 3]]


@pytest.mark.parametrize("cost", [0, 2**30])
def test_the_default_step_in_half_precision_follows_its_formula(monkeypatch, cost):
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, default, **_: default(*args)
    )
    monkeypatch.setattr(_sharing, "LAUNCH_COST", cost)
    x, mixing = normal(400, 12) * np.arange(1, 13) / 9, normal(20, 20, seed=1) / 4
    params = {"a": normal(12, 20), "b": normal(12, 20, seed=2), "head": normal(20, 20)}
    params["c"] = normal(12, 40, seed=3)

    def rest(y, head):
        return jax.nn.standardize(jnp.tanh(y / 4)) @ head @ mixing

    def outputs(p):
        return x @ p["a"] + jnp.sin(x) @ p["b"] + (x @ p["c"])[:, :20] / 9

    def loss_fn(p, _):
        return losses.l2_loss(rest(outputs(p), p["head"]) - 1).mean()

    def root(factor):
        factor = np.float64(factor) / np.trace(factor) * len(factor)
        return scipy.linalg.inv(scipy.linalg.sqrtm(factor + used * np.eye(len(factor))))

    tx = kfac_lite.scale_by_kfac(loss_fn, (), estimator="per_class")
    grads = jax.jit(jax.grad(loss_fn))(params, ())
    step, state = tx.update(grads, tx.init(params), params, batch=())
    used = float(kfac_lite.diagnostics(state).damping)

    def across(x, w):
        """Returns the direction of `x` without its part along `w`."""
        x = x - w * np.vdot(w, x) / np.vdot(w, w)
        return x / np.linalg.norm(x)

    jacobians = jax.vmap(jax.jacobian(rest), (0, None))(outputs(params), params["head"])
    g = root(np.einsum("rzi,rzj->ij", jacobians, jacobians))
    for name, rows in [("a", x), ("b", np.sin(x))]:
        a = root(rows.T @ rows)
        want = a @ kfac_lite.linalg.orthogonalize(a @ grads[name] @ g, steps=3) @ g
        assert_close(*(across(x, params[name]) for x in (step[name], want)), 0.05)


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
