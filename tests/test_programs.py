"""The shape of the compiled step, where a wrong one is only slow."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from toys import normal

import kfac_lite
from kfac_lite import losses

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="These read a CPU's programs."
)


def test_a_step_holds_only_convolutions_that_a_cpu_runs_fast_in_a_branch():
    whole = {name: normal(2, 2, 3, 3) for name in ("first", "frozen", "last")}
    own, x = {name: whole[name] for name in ("first", "last")}, normal(2, 2, 4, 4)

    def loss_fn(params, x):
        for kernel in params.values():
            x = jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))
        return losses.l2_loss(x).mean()

    tx = kfac_lite.scale_by_kfac(loss_fn, x, example_params=whole)
    step = jax.jit(tx.update).lower(own, tx.init(own), own, batch=x, full_params=whole)
    layouts = re.findall(r"dim_labels=([\w>-]+)", step.as_text("hlo"))
    assert layouts == ["b01f_01io->b01f"] * 5  # Three forward, and two backward.


@pytest.mark.parametrize("inverse", ["cholesky", "eigh"])
def test_a_factor_passes_through_a_step_without_being_transposed(inverse):
    def loss_fn(w, x):
        return losses.l2_loss(x @ w).mean()

    w, x = normal(201, 3), normal(4, 201)
    tx = kfac_lite.scale_by_kfac(loss_fn, x, inverse=inverse)
    text = jax.jit(tx.update).lower(w, tx.init(w), w, batch=x).compile().as_text()
    branches = "".join(re.findall(r"= (.*) conditional\(", text))
    assert set(re.findall(r"\[1,201,201\]{(.*?)}", branches)) == {"2,1,0"}
