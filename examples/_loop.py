"""The training loop that all examples share: stepping, timing, logging and resuming."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from examples import _cli, _devices, _logs
from examples._trainer import State, Trace, Trainer

# The host runs ahead of the devices by at most this many steps.
_STEPS_IN_FLIGHT = 10


class Result(NamedTuple):
    """One optimizer's final parameters, on the host, and one row an evaluation."""

    params: Any
    history: list[dict[str, float]]


def train(
    trainer: Trainer, name: str, options: _cli.Options, folder: Path | None
) -> Result:
    """Trains to `options.steps`, from the checkpoint in `folder` if there is one."""
    from tqdm import tqdm

    with contextlib.ExitStack() as stack:
        state, checkpoints, logs = None, None, None
        history: list[dict[str, float]] = []
        if folder is not None:
            from examples._checkpoints import Checkpoints

            checkpoints = Checkpoints(folder / "checkpoints")
            stack.callback(checkpoints.close)
            assert trainer.mesh is not None
            replicated = NamedSharding(trainer.mesh, PartitionSpec())
            state, history = checkpoints.restore(
                jax.eval_shape(trainer.init), replicated
            )
            if _devices.is_primary():
                logs = _logs.Logs(folder, history)
                stack.callback(logs.close)

        step, seconds = 0, 0.0
        if state is None:
            state = trainer.init()
        else:
            step, seconds = int(history[-1]["step"]), history[-1]["seconds"]
            _devices.say(f"{name}: resuming from step {step} of {options.steps}")

        data = jax.block_until_ready(trainer.replicate(trainer.task.data))
        hidden = step == options.steps or not _devices.is_primary()
        bar = tqdm(desc=name, initial=step, total=options.steps, disable=hidden)
        stack.callback(bar.close)
        compile_seconds = None
        while step < options.steps:
            stop = _next_evaluation(step, options.config.eval_every, options.steps)
            jax.block_until_ready(state)
            start = time.perf_counter()
            losses = []
            for done in range(1, stop - step + 1):
                for _ in range(trainer.task.accumulation):
                    state, trace = trainer.step(state, data)
                    losses.append(trace.loss)
                    if compile_seconds is None:
                        # A call returns once its program is compiled and under way.
                        compile_seconds = time.perf_counter() - start
                        start += compile_seconds
                if done % _STEPS_IN_FLIGHT == 0:
                    jax.block_until_ready(state.batches)
                bar.update()
            jax.block_until_ready(state)
            step, seconds = stop, seconds + time.perf_counter() - start

            scores = jax.device_get(trainer.evaluate(state.params, data))
            row = {
                "step": step,
                "loss": np.mean(jax.device_get(losses)).item(),
                **{key: value.item() for key, value in scores.items()},
                **_loss_scale(state),
                "seconds": seconds,
                "ms_per_step": 1000 * seconds / step,
                "compile_seconds": compile_seconds or 0.0,
            }
            history.append(row)
            bar.set_postfix({key: row[key] for key in ("loss", trainer.task.score)})
            # Logs go first: a kill in between then repeats a row instead of losing it.
            if logs is not None:
                logs.write(history, *_on_one_device(state, trace), name == "kfac")
            if checkpoints is not None:
                checkpoints.save(state, history)

    if not math.isfinite(history[-1]["loss"]):
        _devices.say(f"{name} diverged. Lower --config.learning_rate.{name}.")
    return Result(jax.device_get(state.params), history)


def _next_evaluation(step: int, every: int, last: int) -> int:
    """The first step is evaluated, then each multiple of `every`, and the last."""
    return min((step // every + 1) * every, last) if step else 1


def _loss_scale(state: State) -> dict[str, float]:
    if state.loss_scale is None:
        return {}
    return {"loss_scale": float(state.loss_scale.scale)}


def _on_one_device(state: State, trace: Trace) -> tuple[State, Trace]:
    """This host's first copy, on which it can compute without the other hosts."""
    return jax.tree.map(lambda x: x.addressable_data(0), (state, trace))
