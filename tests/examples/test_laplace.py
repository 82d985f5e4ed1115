import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from commands import run

from examples import laplace
from kfac_lite import estimate_curvature, losses

pytestmark = pytest.mark.usefixtures("unplotted", "unlogged")


def test_scores_of_predictions_worked_out_by_hand():
    # One bin is 95% sure and right half the time, the other 60% sure and always right.
    probabilities = [[0.95, 0.05], [0.95, 0.05], [0.4, 0.6]]
    scores = laplace.scores(np.log(probabilities), np.array([0, 1, 1]))
    assert scores == pytest.approx(
        {
            "log_likelihood": np.log(0.95 * 0.05 * 0.6) / 3,
            "calibration_error_percent": (45 + 45 + 40) / 3,
            "error_percent": 100 / 3,
        }
    )


def test_the_posterior_is_that_of_bayesian_linear_regression():
    rows, prior = 2 * laplace.CHUNK + 100, 300.0
    x = np.random.default_rng(0).normal(size=(rows, 2)) @ [[1.0, 0.8], [0.0, 0.5]]
    x[-100:] *= 3  # The short last chunk must count for its size alone.

    def loss_fn(w, batch):
        return losses.l2_loss(batch[0] @ w, batch[1]).mean()

    curvature = laplace.fit(loss_fn, jnp.ones(2), (x, np.zeros(rows)))
    offsets = laplace.draw(curvature, rows, prior, count=20_000)

    precision = x.T @ x + prior * np.eye(2)
    np.testing.assert_allclose(np.linalg.inv(np.cov(offsets.T)), precision, rtol=0.15)


def test_each_layers_prior_maximises_the_marginal_likelihood():
    rng = np.random.default_rng(0)
    x = {"a": rng.normal(size=(9, 3)), "b": 5 * rng.normal(size=(9, 2))}
    params = {"a": jnp.array([0.3, -0.2, 0.1]), "b": jnp.array([2.0, 1.0])}

    def loss_fn(p, x):
        return sum(losses.l2_loss(x[k] @ p[k]).sum() for k in p)

    curvature = estimate_curvature(loss_fn, params, x, "exact")
    for k, found in laplace.likeliest_priors(curvature, params).items():

        def cost(p, w=params[k], x=x[k]):
            logdet = np.linalg.slogdet(x.T @ x + p * np.eye(len(w)))[1]
            return p * float(w @ w) - len(w) * np.log(p) + logdet

        best = scipy.optimize.minimize_scalar(cost, bounds=(1e-3, 1e3)).x
        assert found == pytest.approx(best, rel=1e-2)


def test_predictions_average_the_linearised_model():
    rng = np.random.default_rng(0)
    x, w, offsets = (rng.normal(size=shape) for shape in [(5, 2), (2, 3), (4, 2, 3)])

    class Model:
        def apply(self, variables, x):
            return x @ jnp.square(variables["params"])

    found = laplace.predict(Model(), w, offsets, x)

    logits = x @ (w**2 + 2 * w * np.concatenate([offsets, -offsets]))
    expected = scipy.special.softmax(logits, axis=-1).mean(0)
    np.testing.assert_allclose(np.exp(found), expected, atol=1e-5)


def test_the_example_scores_and_plots_before_and_after(
    tmp_path, data_flag, table, monkeypatch, capsys
):
    monkeypatch.setattr(laplace, "PRIORS", [1e-6, 100.0])
    monkeypatch.setattr(laplace, "CHUNK", 120)
    # Long enough to learn 360 images by heart, which makes a model overconfident.
    flags = ["--steps=300", "--config.batch_size=32", "--config.eval_every=300"]
    flags += [data_flag, "--optimizer=adam", f"--workdir={tmp_path}"]

    last = run(laplace, *flags)["adam"].history[-1]

    shown = capsys.readouterr().out
    assert "prior precision 100, by 40 held-out images" in shown
    assert (tmp_path / "laplace.md").read_text() in shown
    before, after, by_layer = table(tmp_path / "laplace.md").values()
    assert before["log_likelihood"] == pytest.approx(-last["test_loss"], rel=1e-3)
    assert before["error_percent"] == pytest.approx(last["test_error_percent"])
    assert after["log_likelihood"] > before["log_likelihood"]
    assert by_layer != after
    assert by_layer["log_likelihood"] > -np.log(10)  # That of a blind guess.
    assert (tmp_path / "laplace.png").read_bytes().startswith(b"\x89PNG")
