"""What goes on around an example's training loop: timing, logs and resuming."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from examples import cli, devices, files, reports, workdir
from examples.cli import FLAGS
from kfac_lite import summaries

# The host runs ahead of the devices by at most this many steps.
_STEPS_IN_FLIGHT = 10


class State(NamedTuple):
    """Everything that a later step depends on, which is what a checkpoint holds."""

    batches: Any  # How many have been drawn. This alone decides the next one.
    params: Any
    opt_state: Any
    loss_scale: Any = None


class Trace(NamedTuple):
    """What one batch did. Each row of the logs has the means of `metrics`."""

    metrics: dict[str, jax.Array]
    grads: Any = None
    updates: Any = None


class Run:
    """One optimizer's run. Given a folder, it logs and keeps a checkpoint there.

    Attributes:
        data: The example's data, of which every device has a copy.
        history: One row for each evaluation.
        params: Those of the last state that was logged or restored.
    """

    def __init__(self, optimizer: str, data: Any, mesh: Mesh, folder: Any) -> None:
        self.optimizer, self.config, self.length = optimizer, FLAGS.config, FLAGS.steps
        self._mesh, self._replicated = mesh, NamedSharding(mesh, PartitionSpec())
        self.data = jax.device_put(data, self._replicated)
        self.history: list[reports.Row] = []
        self._metrics: list[dict[str, jax.Array]] = []
        self._folder, self._step, self._seconds = folder, 0, 0.0
        self.closing = contextlib.ExitStack()

    def split(self, batch: Any) -> Any:
        """Shares a batch out under `jit`. The compiler then splits the work on it."""
        rows = NamedSharding(self._mesh, PartitionSpec("batch"))
        return jax.lax.with_sharding_constraint(batch, rows)

    def start(self, init: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the checkpoint's state if there is one, and `init`'s if not."""
        state, init = None, jax.jit(init, out_shardings=self._replicated)
        if self._folder:
            self._checkpoints = workdir.Checkpoints(self._folder / "checkpoints")
            self.closing.callback(self._checkpoints.close)
            shapes = jax.eval_shape(init, *arguments)
            state, self.history = self._checkpoints.restore(shapes, self._replicated)
        if self.history:
            last = self.history[-1]
            self._step, self._seconds = int(last["step"]), last["seconds"]
            self._say(f"resuming from step {self._step} of {self.length}")
        if self._folder and devices.is_primary():
            # Both drop whatever a killed run logged after its last checkpoint.
            self._write_metrics(self._folder)
            board = self._folder / "tensorboard"
            self._writer = summaries.Writer(board, start_step=self._step + 1)
            self.closing.callback(self._writer.close)
        state = init(*arguments) if state is None else state
        self.params, kind = state.params, jax.devices()[0].device_kind
        size = optax.tree.size(self.params)
        devices.say(f"Model: {size:,} parameters, on {self._mesh.size} x {kind}")
        return state

    def compile(self, train_step: Callable[..., Any], *arguments: Any) -> Any:
        """Compiles a step that donates its first argument, and says what it needs."""
        step = jax.jit(train_step, donate_argnums=0, out_shardings=self._replicated)
        if self._step == self.length:
            return step
        began = time.perf_counter()
        with jax.set_mesh(self._mesh):
            compiled = step.lower(*arguments).compile()
        self._compile_seconds = time.perf_counter() - began
        self._say(f"estimated memory {memory(compiled) / 2**20:,.1f} MiB")
        return compiled

    def steps(self) -> Iterator[int]:
        """Counts the steps that are left, from 1, behind a progress bar."""
        from tqdm import tqdm

        left = range(self._step + 1, self.length + 1)
        quiet = not left or not devices.is_primary()
        bar = tqdm(left, self.optimizer, self.length, initial=self._step, disable=quiet)
        self._bar, self._began = self.closing.enter_context(bar), time.perf_counter()
        for self._step in bar:
            yield self._step
        stats = jax.local_devices()[0].memory_stats() or {}
        if peak := stats.get("peak_bytes_in_use"):
            self._say(f"measured peak memory so far {peak / 2**20:,.1f} MiB")

    @property
    def is_due(self) -> bool:
        """Whether this step is the first, the last or a multiple of `eval_every`."""
        step = self._step
        return step in (1, self.length) or step % self.config.eval_every == 0

    def add(self, trace: Trace) -> None:
        """Notes what a batch did. The clock stops here if a log is due."""
        self._trace = trace
        self._metrics.append(trace.metrics)
        if self.is_due or self._step % _STEPS_IN_FLIGHT == 0:
            jax.block_until_ready(trace)
            now = time.perf_counter()
            self._seconds, self._began = self._seconds + now - self._began, now

    def log(self, state: Any, scores: dict[str, Any]) -> None:
        """Adds a row to the history, saves, and starts the clock again."""
        means = jax.tree.map(lambda *x: np.mean(x), *jax.device_get(self._metrics))
        scores = {key: float(x) for key, x in (means | scores).items()}
        times = {
            "seconds": self._seconds,
            "ms_per_step": 1000 * self._seconds / self._step,
            "compile_seconds": self._compile_seconds,
        }
        self.history.append({"step": self._step, **scores, **times})
        self._bar.set_postfix(scores)
        # Logs go first: a kill in between then repeats a row instead of losing it.
        if self._folder and devices.is_primary():
            self._write_events(state, scores | times)
            self._write_metrics(self._folder)
        if self._folder:
            self._checkpoints.save(state, self.history)
        self.params, self._metrics, self._began = state.params, [], time.perf_counter()

    def _write_events(self, state: State, scalars: reports.Row) -> None:
        # On its own first copy, this host can compute without the others.
        state, (_, grads, updates) = jax.tree.map(
            lambda x: x.addressable_data(0), (state, self._trace)
        )
        step, writer = self._step, self._writer
        writer.scalars(step, {**scalars, "grads": summaries.statistics(grads)})
        writer.histograms(step, {"params": state.params, "grads": grads})
        if self.optimizer == "kfac":
            writer.health(step, state.opt_state, grads, updates)
        writer.flush()

    def _write_metrics(self, folder: Path) -> None:
        lines = ""
        for row in self.history:
            # JSON has no NaN or infinity.
            finite = {key: x if math.isfinite(x) else None for key, x in row.items()}
            lines += f"{json.dumps(finite)}\n"
        files.write_whole(folder / "metrics.jsonl", lines.encode())

    def _say(self, text: str) -> None:
        devices.say(f"{self.optimizer}: {text}")


def compare(
    example: str,
    train: Callable[[Run], None],
    data: Any,
    plotted: tuple[str, str],
    conclude: Callable[[dict[str, Run], Path | None], None] = lambda *_: None,
    resumable: bool = True,
) -> dict[str, Run]:
    """Calls `train` for each optimizer that the flags ask for, and reports.

    Args:
        plotted: The columns to plot. A run has diverged if the first is not finite.
        conclude: The first host calls it with the runs and the workdir, if any.
        resumable: Whether the workdir gets logs and checkpoints, and is locked.
    """
    config, runs = FLAGS.config, {}
    mesh = Mesh(devices.choose(getattr(FLAGS, "all_devices", False)), "batch")
    parts = config.get("accumulation", 1)
    devices.check_batch(config.get("batch_size", 1), parts, mesh.size)
    folder = FLAGS.workdir and files.make_folder(FLAGS.workdir, "--workdir")
    resumable = resumable and bool(folder)
    with contextlib.ExitStack() as stack:
        if resumable:
            stack.enter_context(workdir.claim(folder, _settings(example, data)))
        for name in dict.fromkeys(FLAGS.optimizer):
            run = runs[name] = Run(
                name, data, mesh, folder / name if resumable else None
            )
            with run.closing:
                train(run)
            run.params = jax.device_get(run.params)
            if not math.isfinite(run.history[-1][plotted[0]]):
                devices.say(f"{name} diverged. Lower --config.learning_rate.{name}.")
        if not devices.is_primary():
            return runs
        last = {name: run.history[-1] for name, run in runs.items()}
        if folder:
            path = folder / ("comparison.md" if resumable else f"{example}.md")
            files.write_whole(path, f"{reports.table(last, 'optimizer')}\n".encode())
            histories = {name: run.history for name, run in runs.items()}
            reports.plot(histories, plotted, path.with_suffix(".png"))
        else:
            print("Add --workdir=FOLDER to keep the results, with plots.")
        conclude(runs, folder)
        print(f"\n{reports.summary(last)}")
    return runs


def memory(compiled: Any) -> int:
    """Returns a program's bytes on one device: arguments, results and temporaries."""
    x = compiled.memory_analysis()
    held = x.argument_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes
    return held + x.temp_size_in_bytes


def _settings(example: str, data: Any) -> dict[str, Any]:
    """Returns all that decides a result. The devices and the data's path do not."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(data):
        digest.update(np.ascontiguousarray(array).data)
    return {
        "example": example,
        "data (SHA-256)": digest.hexdigest(),
        "--steps": FLAGS.steps,
        **{f"--config.{k}": v for k, v in cli.fields(FLAGS.config).items()},
    }
