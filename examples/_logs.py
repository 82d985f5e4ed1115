"""One optimizer's metrics file and TensorBoard events."""

import json
import math
from pathlib import Path

from examples import _files
from examples._trainer import State, Trace
from kfac_lite import summaries

History = list[dict[str, float]]


class Logs:
    """Logs to `folder`, dropping whatever a killed run wrote beyond `history`."""

    def __init__(self, folder: Path, history: History) -> None:
        self._metrics = folder / "metrics.jsonl"
        self._write_metrics(history)
        start = int(history[-1]["step"]) + 1 if history else 0
        self._writer = summaries.Writer(folder / "tensorboard", start_step=start)

    def write(self, history: History, state: State, trace: Trace, kfac: bool) -> None:
        """Logs the last row of `history`, and the tensors of that step."""
        row = dict(history[-1])
        step = int(row.pop("step"))
        gradients = summaries.statistics(trace.grads)
        self._writer.scalars(step, {**row, "grads": gradients})
        self._writer.histograms(step, {"params": state.params, "grads": trace.grads})
        if kfac:
            self._writer.health(step, state.opt_state, trace.grads, trace.updates)
        self._writer.flush()
        self._write_metrics(history)

    def close(self) -> None:
        self._writer.close()

    def _write_metrics(self, history: History) -> None:
        # JSON has no NaN or infinity.
        rows = (
            {key: value if math.isfinite(value) else None for key, value in row.items()}
            for row in history
        )
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        _files.write_whole(self._metrics, lines.encode())
