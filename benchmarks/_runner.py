"""Compiles one training step, and times runs of it."""

import concurrent.futures
import itertools
import math
import statistics
import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import _optimizers
from benchmarks._workloads import Workload
from examples._errors import UserError

WARMUP_SHARE = 0.05


class Result(NamedTuple):
    """The final score, infinite if the run diverged, and the seconds of training."""

    score: float
    seconds: float


def schedule(peak: Any, steps: Any) -> optax.Schedule:
    """Rises over the first 5% of `steps`, then falls linearly to zero."""
    warmup = jnp.maximum(WARMUP_SHARE * steps, 1)

    def rate(step: Any) -> jax.Array:
        falling = (steps - step) / jnp.maximum(steps - warmup, 1)
        return peak * jnp.clip(jnp.minimum((step + 1) / warmup, falling), 0, 1)

    return rate


class Runner:
    """One optimizer on one workload, compiled once for a whole sweep.

    The learning rate, the number of steps, the seed and every float in `options` are
    arguments of the program, and `run` can change them for free. So can it the integer
    options named in `traced`. All other options are compiled in.

        runner = Runner(workload, "kfac_best", {"step_rule": "rms", "damping": 0.1})
        score, seconds = runner.run(steps=300, learning_rate=1e-2, damping=0.03)

    Attributes:
        compile_seconds: Tracing, lowering and compiling the step.
        memory_bytes: The step's arguments, results and temporaries, without the data.
    """

    compile_seconds: float
    memory_bytes: int | None
    _lowered: tuple[Any, ...]
    _programs: dict[int, Any]
    _warm: bool

    def __init__(
        self,
        workload: Workload,
        optimizer: str,
        options: _optimizers.Options | None = None,
        traced: Iterable[str] = (),
    ) -> None:
        self.workload, self.optimizer = workload, optimizer
        self._contestant = _optimizers.get(optimizer)
        options = options or {}
        self._check_takes(options)
        options = {**self._contestant.defaults(options), **options}
        self.has_rate = self._contestant.has_rate(options)
        self._swept = {name: options[name] for name in traced}
        self._swept |= {k: v for k, v in options.items() if isinstance(v, float)}
        self._static = {k: v for k, v in options.items() if k not in self._swept}
        self._phases = self._contestant.phases(self._static)
        self._lock = threading.RLock()
        self._forget_programs()

    def __str__(self) -> str:
        return f"{self.workload.name}/{self.optimizer}"

    def lower(self) -> None:
        """Traces and lowers: the part of `compile` that threads cannot speed up."""
        with self._lock:
            if self._lowered:
                return
            params, data = self.workload.param_shapes, self.workload.data
            arguments = self._arguments(1, 0, 0.0, {})
            start = jax.jit(self._start).lower(params, arguments)
            carry = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), start.out_info
            )
            # Unused arguments are kept so that the data's share of memory is known.
            step = jax.jit(
                self._step, static_argnums=0, donate_argnums=1, keep_unused=True
            )
            began = time.perf_counter()
            steps = {
                p: step.lower(p, carry, data, arguments) for p in set(self._phases)
            }
            self.compile_seconds = time.perf_counter() - began
            self._lowered = (start, steps)

    def compile(self) -> "Runner":
        """Compiles without running. Safe in a thread, and free the second time."""
        with self._lock:
            if self._programs:
                return self
            self.lower()
            start, steps = self._lowered
            began = time.perf_counter()
            programs = {phase: step.compile() for phase, step in steps.items()}
            self.compile_seconds += time.perf_counter() - began
            self.memory_bytes = _memory(programs.values(), self.workload.data)
            self._compiled_start = start.compile()
            self._programs = programs
            return self

    def run(
        self,
        steps: int,
        seed: int = 0,
        learning_rate: float | None = None,
        **options: float,
    ) -> Result:
        """Trains through a whole schedule, then scores.

        An option that the runner does not pass as an array yet costs a compilation.
        """
        params, seconds = self.train(steps, seed, learning_rate, **options)
        score = float(self.workload.score(params, self.workload.data))
        # Rounded, or float32 could put 50 errors in 10,000 just above 0.5%.
        score = float(f"{score:.6g}") if math.isfinite(score) else math.inf
        return Result(score, seconds)

    def train(
        self,
        steps: int,
        seed: int = 0,
        learning_rate: float | None = None,
        **options: float,
    ) -> tuple[Any, float]:
        """As `run`, but gives the parameters in place of their score."""
        params, (seconds,) = self._time([steps], seed, learning_rate, options)
        return params, seconds

    def step_seconds(
        self,
        steps: int,
        skip: int = 0,
        repeats: int = 1,
        learning_rate: float | None = None,
        **options: float,
    ) -> float:
        """The time of a step: the median over `repeats` stretches, after `skip`."""
        _, seconds = self._time([skip] + [steps] * repeats, 0, learning_rate, options)
        return statistics.median(seconds[1:]) / steps

    def _time(
        self,
        stretches: Sequence[int],
        seed: int,
        learning_rate: float | None,
        options: _optimizers.Options,
    ) -> tuple[Any, list[float]]:
        if stretches[-1] < 1:
            raise UserError(f"A run takes at least 1 step, not {stretches[-1]}.")
        if self.has_rate and learning_rate is None:
            raise UserError(f"{self} needs a learning_rate.")
        self._sweep_too(options)
        self.compile()
        data, params = self.workload.data, self.workload.params(seed)
        arguments = self._arguments(sum(stretches), seed, learning_rate or 0.0, options)
        if not self._warm:
            carry = self._compiled_start(params, arguments)
            for program in self._programs.values():
                carry = jax.block_until_ready(program(carry, data, arguments))
            del carry
            self._warm = True
        carry = jax.block_until_ready(self._compiled_start(params, arguments))
        programs = itertools.cycle([self._programs[phase] for phase in self._phases])
        seconds = []
        for steps in stretches:
            began = time.perf_counter()
            for program in itertools.islice(programs, steps):
                carry = program(carry, data, arguments)
            jax.block_until_ready(carry)
            seconds.append(time.perf_counter() - began)
        return carry[0], seconds

    def _method(self, arguments: Any) -> _optimizers.Method:
        rate = schedule(arguments["learning_rate"], arguments["steps"])
        options = {**self._static, **arguments["options"]}
        return _optimizers.Method(*self._contestant.build(self.workload, rate, options))

    def _start(self, params: Any, arguments: Any) -> Any:
        state = self._method(arguments).init(params)
        # The step donates its parameters, and the workload's must outlive it.
        return jax.tree.map(jnp.copy, params), state, jnp.zeros((), jnp.int32)

    def _step(self, phase: int, carry: Any, data: Any, arguments: Any) -> Any:
        params, state, count = carry
        # Flipping the bits keeps this stream apart from the one that drew `params`.
        key = jax.random.fold_in(jax.random.key(~arguments["seed"]), count)
        batch_key, step_key = jax.random.split(key)
        batch = self.workload.sample(data, batch_key)
        params, state = self._method(arguments).step(
            params, state, batch, step_key, phase
        )
        return params, state, count + 1

    def _arguments(
        self, steps: int, seed: int, learning_rate: float, options: _optimizers.Options
    ) -> Any:
        arrays = {
            name: np.array(
                options.get(name, default),
                np.float32 if isinstance(default, float) else np.int32,
            )
            for name, default in self._swept.items()
        }
        return jax.device_put(
            {
                "steps": np.float32(steps),
                "seed": np.uint32(seed),
                "learning_rate": np.float32(learning_rate),
                "options": arrays,
            }
        )

    def _sweep_too(self, options: _optimizers.Options) -> None:
        self._check_takes(options)
        for name, value in options.items():
            if name in self._swept:
                if isinstance(self._swept[name], int) and value != int(value):
                    raise UserError(f"`{name}` is an integer in {self}, not {value}.")
            elif name in self._static or not isinstance(value, float):
                raise UserError(
                    f"`{name}` is compiled into {self}. Make another Runner with it "
                    "among the options, and name it in `traced` if it is an integer "
                    "that the optimizer accepts as an array."
                )
        new = {k: v for k, v in options.items() if k not in self._swept}
        if new:
            if self._programs:
                warnings.warn(
                    f"Compiling {self} again for {', '.join(new)}. Give the Runner a "
                    "value at the start to avoid this.",
                    stacklevel=2,
                )
            self._swept |= new
            self._forget_programs()

    def _check_takes(self, options: _optimizers.Options) -> None:
        if options and not self._contestant.takes_options:
            raise UserError(
                f"{self.optimizer} stands for the defaults, so it cannot take "
                f"{', '.join(options)}. Use kfac_best."
            )

    def _forget_programs(self) -> None:
        self._lowered = ()
        self._programs = {}
        self._warm = False
        self.compile_seconds = 0.0
        self.memory_bytes = None


def compile_all(
    runners: Sequence[Runner], threads: int = 8, score: bool = True
) -> dict[Runner, Exception]:
    """Compiles runners side by side, and returns the errors of those that fail.

    Tracing stays on this thread, so that no runner's `compile_seconds` includes a wait
    for the interpreter. The workloads' `init` and `score` are compiled as well.
    """

    def prepare(workload: Workload) -> None:
        params = workload.params(0)
        jax.block_until_ready(
            workload.score(params, workload.data) if score else params
        )

    workloads = dict.fromkeys(runner.workload for runner in runners)
    errors: dict[Runner, Exception] = {}
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        jobs = {}
        for runner in runners:
            try:
                runner.lower()
            except Exception as error:
                errors[runner] = error
                continue
            jobs[runner] = pool.submit(runner.compile)
            if threads == 1:
                concurrent.futures.wait([jobs[runner]])
        for job in [pool.submit(prepare, workload) for workload in workloads]:
            job.result()
        for runner, compiling in jobs.items():
            try:
                compiling.result()
            except Exception as error:
                errors[runner] = error
    return errors


def _memory(programs: Iterable[Any], data: Any) -> int | None:
    # The device's own peak cannot be reset between contestants.
    analyses = [program.memory_analysis() for program in programs]
    if any(analysis is None for analysis in analyses):
        return None
    return max(
        analysis.argument_size_in_bytes
        + analysis.output_size_in_bytes
        + analysis.temp_size_in_bytes
        - analysis.alias_size_in_bytes
        for analysis in analyses
    ) - sum(x.nbytes for x in jax.tree.leaves(data))
