"""How well a classifier's probabilities match how often it is right."""

from pathlib import Path
from typing import Any

import numpy as np

from examples import _figures, _files, _report

BINS = 10


def reliability(log_probs: Any, labels: Any) -> tuple[Any, Any, Any]:
    """The mean confidence, accuracy and size of each confidence bin that is in use."""
    confidence = np.exp(np.max(log_probs, axis=-1))
    right = np.argmax(log_probs, axis=-1) == labels
    bins = np.digitize(confidence, np.arange(1, BINS) / BINS)
    sizes = np.bincount(bins)
    used = sizes > 0
    confidence, right = (np.bincount(bins, x)[used] for x in (confidence, right))
    return confidence / sizes[used], right / sizes[used], sizes[used]


def scores(log_probs: Any, labels: Any) -> dict[str, float]:
    """The mean log-likelihood, the expected calibration error and the error rate."""
    confidence, accuracy, sizes = reliability(log_probs, labels)
    gap = np.average(abs(confidence - accuracy), weights=sizes)
    return {
        "log_likelihood": float(_of_labels(log_probs, labels).mean()),
        "calibration_error_percent": float(100 * gap),
        "error_percent": float(100 * np.average(1 - accuracy, weights=sizes)),
    }


def report(predictions: dict[str, Any], labels: Any, folder: Path | None) -> None:
    """Prints the scores of each set of log-probabilities. Plots go to `folder`."""
    predictions = {name: np.asarray(x) for name, x in predictions.items()}
    rows = {name: scores(x, labels) for name, x in predictions.items()}
    table = _report.table(rows, "on the test images")
    print(f"\n{table}\n", flush=True)
    if folder is None:
        return
    _files.write_whole(folder / "laplace.md", f"{table}\n".encode())
    with _figures.drawing(folder / "laplace.png", size=(10, 4.5)) as figure:
        diagram, worst = figure.subplots(1, 2)
        diagram.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
        for name, log_probs in predictions.items():
            confidence, accuracy, sizes = reliability(log_probs, labels)
            [line] = diagram.plot(confidence, accuracy, label=name)
            colour = line.get_color()
            diagram.scatter(confidence, accuracy, 6 * np.sqrt(sizes), color=colour)
            losses = np.sort(-_of_labels(log_probs, labels))[::-1][:100]
            worst.plot(np.arange(len(losses)) + 1, losses, color=colour)
        diagram.set(xlabel="confidence (larger dot: more images)", ylabel="accuracy")
        diagram.legend()
        worst.set(xlabel="test images, worst first", ylabel="negative log-likelihood")


def _of_labels(log_probs: Any, labels: Any) -> np.ndarray:
    return np.asarray(log_probs)[np.arange(len(labels)), labels]
