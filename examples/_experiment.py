"""Runs a task with each optimizer asked for, and reports how they compare."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from examples import _cli, _devices, _loop, _memory, _report, _workdir
from examples._trainer import Task, Trainer

Results = dict[str, _loop.Result]


def run(
    task: Task,
    options: _cli.Options,
    conclude: Callable[[Results, Path | None], None] | None = None,
) -> Results:
    """Trains, calls `conclude(results, workdir)` on the first host, and reports."""
    devices = _devices.choose(options.all_devices)
    _devices.check_batch(options.config.batch_size, task.accumulation, len(devices))
    workdir = None if options.workdir is None else Path(options.workdir).expanduser()
    with contextlib.ExitStack() as stack:
        if workdir is not None:
            stack.enter_context(_workdir.claim(workdir, _settings(task, options)))
        shapes = jax.eval_shape(task.init, jax.random.key(0))
        size = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        _devices.say(
            f"Model: {size:,} parameters, on {len(devices)} x {devices[0].device_kind}"
        )
        results = {}
        for name in options.optimizers:
            trainer = Trainer(task, name, options.config, options.steps, devices)
            _devices.say(f"{name}: {_memory.estimate(trainer, len(devices))}")
            folder = None if workdir is None else workdir / name
            results[name] = _loop.train(trainer, name, options, folder)
            if peak := _memory.peak(jax.local_devices()[0]):
                _devices.say(f"{name}: {peak}")

        if _devices.is_primary():
            histories = {name: result.history for name, result in results.items()}
            if workdir is not None:
                _report.save(histories, task.score, workdir)
            if conclude is not None:
                conclude(results, workdir)
            if workdir is None:
                print("Add --workdir=FOLDER for plots, TensorBoard and checkpoints.")
            print(f"\n{_report.summary(histories)}", flush=True)
    return results


def _settings(task: Task, options: _cli.Options) -> dict[str, object]:
    """All that decides a run's result. The devices and the data's path do not."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(task.data):
        digest.update(np.ascontiguousarray(array).data)
    return {
        "example": task.name,
        "data (SHA-256)": digest.hexdigest(),
        "--steps": options.steps,
        **{f"--config.{k}": v for k, v in _cli.fields(options.config).items()},
    }
