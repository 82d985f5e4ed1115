"""Compiles one training step, and times runs of it."""

import concurrent.futures
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import _optimizers
from benchmarks.jobs.job import Job
from examples.runs import memory
from kfac_lite import diagnostics
from kfac_lite.tree import nbytes


class Result(NamedTuple):
    """The final score, infinite if the run diverged, and the seconds of training."""

    score: float
    seconds: float


class Runner:
    """One optimizer on one job, compiled once for a whole sweep.

    The number of steps, the seed and each of `values` are arguments of the program, so
    `run` can change them for free. `options` are compiled in.

        runner = Runner(job, "kfac", {"step_rule": "rms"}, {"learning_rate": 0.01})
        score, seconds = runner.run(steps=300, learning_rate=0.02)

    Attributes:
        tracing_seconds: Tracing and lowering `init` and the step.
        compile_seconds: The same, and compiling them.
        memory_bytes: The step's arguments, results and temporaries, without the data.
        noise: For `kfac`, the share of noise in the gradient, half way through a run.
    """

    def __init__(
        self, job: Job, optimizer: str, options: Any = None, values: Any = None
    ) -> None:
        self.job, self.optimizer, self.options = job, optimizer, dict(options or {})
        self._contestant = _optimizers.get(optimizer)
        knobs = self._contestant.knobs.items()
        self.values = {k: x.start for k, x in knobs if k not in self.options}
        self.values |= {"learning_rate": job.rate, **(values or {})}
        self._programs: list[Any] = []
        self._warm = False
        self.noise: float | None = None

    def __str__(self) -> str:
        return f"{self.job.name}/{self.optimizer}"

    def lower(self) -> tuple[Any, Any]:
        """Lowers `init` and the step, which threads cannot speed up."""
        params, arguments = self.job.param_shapes, self._arguments(1)
        began = time.perf_counter()
        start = jax.jit(self._start).lower(params, arguments)
        carry = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), start.out_info
        )
        # Unused arguments are kept so that the data's share of memory is known.
        step = jax.jit(self._step, donate_argnums=0, keep_unused=True)
        lowered = start, step.lower(carry, self.job.data, arguments)
        self.tracing_seconds = time.perf_counter() - began
        return lowered

    def compile(self, lowered: Any = None) -> "Runner":
        """Compiles without running. It is free the second time."""
        if not self._programs:
            lowered, began = lowered or self.lower(), time.perf_counter()
            self._programs = [program.compile() for program in lowered]
            self.compile_seconds = self.tracing_seconds + time.perf_counter() - began
            # The device's own peak cannot be reset between contestants.
            self.memory_bytes = memory(self._programs[1]) - nbytes(self.job.data)
        return self

    def run(self, steps: int, seed: int = 0, **values: float) -> Result:
        """Trains through a whole schedule, then scores."""
        params, seconds = self._time([steps // 2, steps - steps // 2], seed, values)
        score = float(self.job.score(params, self.job.data))
        return Result(score if math.isfinite(score) else math.inf, sum(seconds))

    def step_seconds(
        self, steps: int, skip: int = 0, repeats: int = 1, **values: float
    ) -> float:
        """The time of a step: the median over `repeats` stretches, after `skip`."""
        _, seconds = self._time([skip] + [steps] * repeats, 0, values)
        return statistics.median(seconds[1:]) / steps

    def _time(self, stretches: Sequence[int], seed: int, values: Any) -> Any:
        start, step = self.compile()._programs
        data, params = self.job.data, self.job.params(seed)
        arguments = self._arguments(sum(stretches), seed, **values)
        if not self._warm:
            jax.block_until_ready(step(start(params, arguments), data, arguments))
            self._warm = True
        carry = jax.block_until_ready(start(params, arguments))
        seconds: list[float] = []
        for steps in stretches:
            if seconds and self.optimizer == "kfac":
                noise = _noise(carry[1])
                self.noise = None if noise is None else round(float(noise), 2)
            began = time.perf_counter()
            for _ in range(steps):
                carry = step(carry, data, arguments)
            jax.block_until_ready(carry)
            seconds.append(time.perf_counter() - began)
        return carry[0], seconds

    def _method(self, arguments: Any) -> _optimizers.Method:
        job, options = self.job, self.options | arguments["values"]
        peak = options.pop("learning_rate")
        rate = _optimizers.schedule(peak, arguments["steps"])
        decay = job.weight_decay and job.weight_decay * job.rate / peak
        return self._contestant.build(job, rate, decay, options)

    def _start(self, params: Any, arguments: Any) -> Any:
        state = self._method(arguments)[0](params)
        # The step donates its parameters, and the job's must outlive it.
        return jax.tree.map(jnp.copy, params), state, jnp.zeros((), jnp.int32)

    def _step(self, carry: Any, data: Any, arguments: Any) -> Any:
        params, state, count = carry
        # Flipping the bits keeps this stream apart from the one that drew `params`.
        key = jax.random.fold_in(jax.random.key(~arguments["seed"]), count)
        batch_key, step_key = jax.random.split(key)
        batch = self.job.sample(data, batch_key, count)
        params, state = self._method(arguments)[1](params, state, batch, step_key)
        return params, state, count + 1

    def _arguments(self, steps: int, seed: int = 0, **values: float) -> Any:
        arrays = {name: np.float32(x) for name, x in (self.values | values).items()}
        return jax.device_put(
            {"steps": np.float32(steps), "seed": np.uint32(seed), "values": arrays}
        )


@jax.jit
def _noise(state: Any) -> Any:
    return diagnostics(state).noise


def compile_all(runners: Sequence[Runner], threads: int) -> dict[Runner, Exception]:
    """Compiles runners side by side, and returns the errors of those that fail.

    Tracing stays on this thread, so that no runner's `compile_seconds` includes a wait
    for the interpreter.
    """
    errors: dict[Runner, Exception] = {}
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        pending = {}
        for runner in runners:
            try:
                pending[runner] = pool.submit(runner.compile, runner.lower())
            except Exception as error:
                errors[runner] = error
            if threads == 1:
                concurrent.futures.wait(pending.values())
        for runner, compiling in pending.items():
            if isinstance(failure := compiling.exception(), Exception):
                errors[runner] = failure
    return errors
