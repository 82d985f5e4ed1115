"""Runs the recipes of docs/libraries.md, for each library that is installed.

Each test's name starts with its library's, by which scripts/recipes selects it.
"""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import assert_close, flat

import kfac_lite
from benchmarks import libraries


def run(*blocks, **replaced):
    """Runs code, with some of the first block's variables replaced."""
    names = {"__name__": __name__}
    for i, block in enumerate(blocks):
        exec(block, names)
        names |= {} if i else replaced
    return names


def recipe(library):
    pytest.importorskip(library.lower())
    return run(*libraries.blocks(library))


def printed(capsys):
    return float(capsys.readouterr().out.split()[-1])


def assert_true_blocks(found, count, ending="kernel"):
    kinds = [kind for x, kind in found.blocks.items() if x.endswith(ending)]
    assert kinds == count * ["dense"]


def test_flax_train_state_fits_a_function(capsys):
    names = run(*libraries.blocks("TrainState"))
    assert printed(capsys) < 0.03 * names["y"].var()
    found = kfac_lite.describe(names["loss_fn"], names["params"], names["held_out"])
    assert_true_blocks(found, 3)


def test_flax_nnx_optimizer_trains_a_classifier(capsys, nnx):
    names = run(*libraries.blocks("NNX"))
    assert printed(capsys) < 0.2 * np.log(4)
    found = kfac_lite.describe(names["loss_fn"], names["model"], names["held_out"])
    assert_true_blocks(found, 3)


def test_numpyro_trains_a_guide_and_finds_the_noise():
    names = recipe("NumPyro")
    assert names["result"].params["noise"] == pytest.approx(0.1, rel=0.1)
    params = names["svi"].optim.get_params(names["result"].state.optim_state)
    assert_true_blocks(kfac_lite.describe(names["loss_fn"], params, names["data"]), 3)


def test_flowjax_fits_better_than_any_gaussian(capsys):
    names = recipe("flowjax")
    entropy = 4 * np.log(2 * np.pi * np.e) - 7 * np.log(3)
    gaussian = np.linalg.slogdet(2 * np.pi * np.e * np.cov(names["held_out"].T))[1] / 2
    assert entropy < printed(capsys) < gaussian - 0.5
    params = names["eqx"].filter(names["flow"], names["eqx"].is_inexact_array)
    found = kfac_lite.describe(names["loss_fn"], params, names["data"][:512])
    assert set(found.blocks.values()) == {"dense"}


def test_optimistix_minimises_with_arrays_in_the_example_batch(capsys):
    names = recipe("Optimistix")
    assert printed(capsys) < 0.005 * names["data"][1].var()
    found = kfac_lite.describe(names["loss_fn"], names["params"], names["data"])
    assert_true_blocks(found, 3)


def test_optimistix_drives_gauss_newton_to_the_answer_and_stops(float64):
    optx = pytest.importorskip("optimistix")
    t = np.linspace(0, 1e-8, 40)

    def loss_fn(p, _):
        decay = p[0] * jnp.exp(-t / p[1])
        return kfac_lite.losses.l2_loss(decay, 5 * np.exp(-t / 2e-9)).sum() + 1

    solver = optx.OptaxMinimiser(kfac_lite.gauss_newton(loss_fn, ()), 1e-10, 0.0)
    solution = optx.minimise(loss_fn, solver, jnp.array([1.0, 1e-8]))
    np.testing.assert_allclose(solution.value, [5, 2e-9], rtol=1e-7)
    assert solution.stats["num_steps"] < 30


def test_diffrax_is_fitted_by_gauss_newton_under_its_default_adjoint(float64):
    diffrax = pytest.importorskip("diffrax")

    def loss_fn(rate, _):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        end = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.05, 1.0).ys[0]
        return kfac_lite.losses.l2_loss(end, np.exp(-2.0))

    tx, rate = kfac_lite.gauss_newton(loss_fn, ()), jnp.array(1.0, float)
    step = jax.jit(lambda x, state: tx.update(jax.grad(loss_fn)(x, ()), state, x))
    state = tx.init(rate)
    for _ in range(10):
        update, state = step(rate, state)
        rate += update
    assert rate == pytest.approx(2, rel=1e-6)


def test_diffrax_learns_the_pendulum_with_true_blocks_under_the_direct_adjoint(capsys):
    names = recipe("diffrax")
    assert printed(capsys) < 0.005 * names["data"][1].var()
    direct, default = (
        kfac_lite.describe(names[x], names["model"], names["data"])
        for x in ("direct", "loss_fn")
    )
    assert_true_blocks(direct, 3, "weight")
    assert "tnt" in default.blocks.values()  # Or the page's advice is out of date.


@pytest.fixture
def netket(float64):
    """Returns its blocks, and undoes the float64 and the mesh that its import sets."""
    if not importlib.util.find_spec("netket"):
        pytest.skip("netket is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETKET_ENABLE_X64", "0")
        patch.setenv("NETKET_SHARDING", "0")
        importlib.import_module("netket")
    return libraries.blocks("NetKet")


def test_netket_finds_the_ground_state_with_kfac(netket, capsys):
    names = run(*netket[:2])
    assert printed(capsys) == pytest.approx(-44.914, rel=0.02)
    state = names["state"]
    found = kfac_lite.describe(names["fisher"], state.parameters, state.samples)
    assert_true_blocks(found, 1)


@pytest.mark.parametrize("dtype", ["float", "complex"])
def test_netket_takes_the_same_steps_with_gauss_newton(netket, dtype):
    setup = netket[0].replace("param_dtype=float", f"param_dtype={dtype}")
    start = flat(run(setup)["state"].parameters)
    ours, theirs = (
        flat(run(setup, x, steps=3, exact_energy=id)["state"].parameters) - start
        for x in (netket[2], libraries.VMC_SR.format("on_the_fly=False"))
    )
    assert np.abs(theirs).max() > 1e-3
    assert_close(ours, theirs, 1e-7)


def test_ferminet_finds_the_energy_of_helium():
    names = recipe("FermiNet")
    assert np.mean(names["history"][-100:]) == pytest.approx(-2.9037, abs=0.01)
    found = kfac_lite.describe(names["fisher"], names["params"], names["data"])
    assert {kind for x, kind in found.blocks.items() if x.endswith("/w")} == {"dense"}


def test_jinns_solves_poissons_equation():
    names = recipe("jinns")
    x = jax.random.uniform(jax.random.key(0), (64, 2))
    found = jax.vmap(lambda x: names["u"](x, names["trained"]))(x)[:, 0]
    np.testing.assert_allclose(found, jnp.sin(jnp.pi * x).prod(1), atol=0.02)


def test_laplax_predicts_as_bayesian_linear_regression_does():
    names = recipe("laplax")
    x = np.c_[names["x"], np.ones(20)]
    deviation = np.linalg.inv(x.T @ x + 2 * np.eye(4)).sum() ** 0.5
    np.testing.assert_allclose(names["prediction"]["pred_std"], deviation, rtol=1e-4)
    np.testing.assert_allclose(
        names["prediction"]["samples"].std(0), deviation, rtol=0.1
    )
