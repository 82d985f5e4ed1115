"""Calibrates an MNIST classifier with a Kronecker-factored Laplace approximation.

python -m examples.laplace --workdir=runs/laplace

The posterior is a Gaussian around the trained parameters. Its precision is N C + P, for
N training images, the curvature C of the mean loss, and a diagonal prior precision P.
The prior is chosen in two ways: one number by held-out images, and one for each layer
by the marginal likelihood, which needs no held-out data.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kfac_lite
from examples import cli, files, mnist, mnist_data, reports, runs
from examples.errors import UserError
from examples.mnist import define_flags

PRIORS = np.logspace(0, 4, 9)
SAMPLES, BINS = 20, 10
CHUNK = 250  # Images that go through the model at a time.


def fit(loss_fn: Any, params: Any, data: Any) -> kfac_lite.Curvature:
    """The curvature of the mean loss over all of `data`."""

    def estimate(start: int) -> kfac_lite.Curvature:
        batch = jax.tree.map(lambda x: x[start : start + CHUNK], data)
        key = jax.random.key(start)
        return kfac_lite.estimate_curvature(loss_fn, params, batch, key=key)

    estimates = map(estimate, range(0, len(data[0]), CHUNK))
    return functools.reduce(kfac_lite.Curvature.average, estimates)


def likeliest_priors(summed: kfac_lite.Curvature, params: Any) -> dict[str, jax.Array]:
    """Maximises the marginal likelihood over a precision for each entry of `params`.

    This is MacKay's (1992) iteration. `summed` is the curvature of the summed loss.
    """
    slopes_of = jax.grad(summed.logdet)
    priors = dict.fromkeys(params, jnp.ones(()))
    for _ in range(30):
        for layer, slope in slopes_of(priors).items():
            # This many of the layer's parameters are set by the data, not the prior.
            determined = optax.tree.size(params[layer]) - priors[layer] * slope
            squares = optax.tree.norm(params[layer], squared=True)
            priors[layer] = jnp.clip(determined / squares, 1e-3, 1e8)
    return priors


@jax.jit(static_argnames="count")
def draw(curvature: kfac_lite.Curvature, size: int, prior: Any, count: int) -> Any:
    """Offsets from the trained parameters, with covariance (size C + prior I)^-1."""
    keys = jax.random.split(jax.random.key(0), count)
    damping = jax.tree.map(lambda x: x / size, prior)
    offsets = jax.vmap(lambda key: curvature.sample(key, damping))(keys)
    return jax.tree.map(lambda x: x / size**0.5, offsets)


@jax.jit(static_argnames="model")
def predict(model: Any, params: Any, offsets: Any, images: Any) -> jax.Array:
    """Log-probabilities, averaged over the offsets and their negatives.

    The model is linearised in its parameters, as the Gauss-Newton curvature assumes.
    """

    def one_image(image: jax.Array) -> jax.Array:
        logits, linear = jax.linearize(
            lambda params: model.apply({"params": params}, image[None])[0], params
        )
        changes = jax.lax.map(linear, offsets)
        each = jax.nn.log_softmax(logits + jnp.concatenate([changes, -changes]))
        return jax.nn.logsumexp(each, axis=0) - jnp.log(len(each))

    return jax.lax.map(one_image, images, batch_size=CHUNK)


def calibrate(name: str, model: Any, params: Any, data: Any, held_out: Any) -> Any:
    """Returns the test images' log-probabilities, without a posterior and with two."""
    loss_fn = functools.partial(mnist.cross_entropy, model)
    curvature = fit(loss_fn, params, data["train"])
    size, test = len(data["train"][1]), data["test"][0]

    def posterior(prior: Any, images: Any) -> jax.Array:
        return predict(model, params, draw(curvature, size, prior, SAMPLES), images)

    def validate(prior: float) -> float:
        return scores(posterior(prior, held_out[0]), held_out[1])["log_likelihood"]

    prior = max(PRIORS, key=validate)
    print(f"{name}: prior precision {prior:.3g}, by {len(held_out[1])} held-out images")
    priors = likeliest_priors(size * curvature, params)
    listed = ", ".join(f"{layer} {x:.3g}" for layer, x in priors.items())
    print(f"{name}: {listed}, by the marginal likelihood")
    return {
        name: jax.nn.log_softmax(model.apply({"params": params}, test)),
        f"{name} + Laplace": posterior(prior, test),
        f"{name} + Laplace by layer": posterior(priors, test),
    }


def reliability(log_probs: Any, labels: Any) -> tuple[Any, Any, Any]:
    """The mean confidence, accuracy and size of each confidence bin that is in use."""
    confidence, right = np.exp(log_probs.max(-1)), log_probs.argmax(-1) == labels
    bins = np.digitize(confidence, np.arange(1, BINS) / BINS)
    _, bins, sizes = np.unique(bins, return_inverse=True, return_counts=True)
    confidence, right = (np.bincount(bins, x) / sizes for x in (confidence, right))
    return confidence, right, sizes


def scores(log_probs: Any, labels: Any) -> dict[str, float]:
    """The mean log-likelihood, the expected calibration error and the error rate."""
    confidence, accuracy, sizes = reliability(log_probs, labels)
    gap = np.average(abs(confidence - accuracy), weights=sizes)
    return {
        "log_likelihood": float(log_probs[np.arange(len(labels)), labels].mean()),
        "calibration_error_percent": float(100 * gap),
        "error_percent": float(100 * np.average(1 - accuracy, weights=sizes)),
    }


def report(predictions: dict[str, Any], labels: Any, folder: Path | None) -> None:
    """Prints the scores of each set of log-probabilities, and plots its reliability."""
    rows = {name: scores(x, labels) for name, x in predictions.items()}
    table = reports.table(rows, "on the test images") + "\n"
    print(f"\n{table}")
    if folder is None:
        return
    files.write_whole(folder / "laplace.md", table.encode())
    with reports.drawing(folder / "laplace.png", size=(6, 5)) as figure:
        panel = figure.subplots()
        panel.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
        for name, log_probs in predictions.items():
            confidence, accuracy, sizes = reliability(log_probs, labels)
            [line] = panel.plot(confidence, accuracy, label=name)
            panel.scatter(confidence, accuracy, 6 * sizes**0.5, color=line.get_color())
        panel.set(xlabel="confidence (larger dot: more images)", ylabel="accuracy")
        panel.legend()


def main() -> dict[str, runs.Run]:
    model = mnist.MODELS[cli.start(model=mnist.MODELS).model]
    data = mnist_data.from_flags()
    images, labels = data["train"]
    held = min(len(labels) // 10, 1000)
    if not held:
        raise UserError(
            "This example holds out a tenth of the training images, so it needs at "
            "least 10. Choose another --data_dir."
        )
    data["train"] = images[held:], labels[held:]
    held_out = images[:held], labels[:held]

    def conclude(finished: dict[str, runs.Run], folder: Path | None) -> None:
        predictions: dict[str, Any] = {}
        for name, run in finished.items():
            predictions |= calibrate(name, model, run.params, data, held_out)
        report(predictions, data["test"][1], folder)

    return runs.compare("laplace", mnist.train, data, mnist.PLOTTED, conclude)


if __name__ == "__main__":
    cli.run(define_flags, main)
