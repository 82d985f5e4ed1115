"""Runs the recipes of docs/libraries.md, for each library that is installed."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_lite

PAGE = Path(__file__).parents[1] / "docs" / "libraries.md"


def run(library):
    pytest.importorskip(library.lower())
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {library}\n")[1]
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


def test_ferminet_finds_the_energy_of_helium():
    names = run("FermiNet")
    assert np.mean(names["history"][-100:]) == pytest.approx(-2.9037, abs=0.01)
    found = kfac_lite.describe(names["fisher"], names["params"], names["data"])
    assert {kind for x, kind in found.blocks.items() if x.endswith("/w")} == {"dense"}


def test_jinns_solves_poissons_equation():
    names = run("jinns")
    x = jax.random.uniform(jax.random.key(0), (64, 2))
    found = jax.vmap(lambda x: names["u"](x, names["trained"]))(x)[:, 0]
    np.testing.assert_allclose(found, jnp.sin(jnp.pi * x).prod(1), atol=0.02)


def test_laplax_predicts_as_bayesian_linear_regression_does():
    names = run("laplax")
    x = np.c_[names["x"], np.ones(20)]
    deviation = np.linalg.inv(x.T @ x + 2 * np.eye(4)).sum() ** 0.5
    np.testing.assert_allclose(names["prediction"]["pred_std"], deviation, rtol=1e-4)
    np.testing.assert_allclose(
        names["prediction"]["samples"].std(0), deviation, rtol=0.1
    )
