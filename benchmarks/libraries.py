"""Races the recipes of docs/libraries.md, as that page spells them, on one CPU core.

Usage: python -m benchmarks.libraries [RACE ...]
"""

import contextlib
import functools
import io
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.compilation_cache import compilation_cache

from benchmarks import _leads, _search
from benchmarks._optimizers import Knob

PAGE = Path(__file__).parents[1] / "docs" / "libraries.md"
RACES = "TrainState", "NNX", "NumPyro", "flowjax", "Optimistix", "diffrax", "NetKet"
RATES = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0
START = 3e-2
SHARES = 0.75, 0.5, 0.25, 0.125
VMC_SR = """
state.sample()  # The recipe draws its example batch, so this keeps the chains in step.
nk.driver.VMC_SR(
    hamiltonian, optax.sgd(1e-2), variational_state=state, diag_shift=1e-2,
    momentum=0.8, {}
).run(steps, show_progress=False)
print(exact_energy(state))
"""


def blocks(library: str) -> list[str]:
    """Returns the code in a library's section of the page."""
    page = PAGE.read_text(encoding="utf-8")
    section = re.split(rf"\n## (?:Flax )?{library}\n", page)[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


class Run(NamedTuple):
    loss: float
    steps: int
    seconds: float
    compiling: float


class Compiling:
    """Adds up the CPU time inside JAX's tracing, lowering and compiling, which nest."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def __call__(self, change: int, event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            if 0 in (self._depth, self._depth + change):
                self.seconds -= change * time.process_time()
            self._depth += change


COMPILING = Compiling()


def run(setup: str, recipe: str, share: float = 1.0, **given: Any) -> Run:
    """Times a recipe up to its last line, which prints the loss."""
    names = {"__name__": __name__, "optax": optax, **given}
    exec(setup, names)
    names["steps"] = round(share * names["steps"])
    training, _, loss = recipe.rpartition("print")
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        start, before = time.process_time(), COMPILING.seconds
        exec(training, names)
        seconds, compiling = time.process_time() - start, COMPILING.seconds - before
    value = float(eval(loss, names))
    value = math.inf if math.isnan(value) else value
    return Run(value, names["steps"], seconds - compiling, compiling)


def decayed(tx: Any, peak: float, steps: int) -> optax.GradientTransformation:
    """Scales by a cosine. Its numbers are state, so that the runs share one program."""

    def cosine(peak: Any, steps: Any) -> optax.GradientTransformation:
        return optax.scale_by_schedule(
            lambda t: peak * jnp.cos(jnp.pi / 2 * t / steps) ** 2
        )

    return optax.chain(tx, optax.inject_hyperparams(cosine)(peak, float(steps)))


def forget_programs(folder: str) -> None:
    jax.clear_caches()
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(tempfile.mkdtemp(dir=folder))


def tune(attempt: Callable[..., Run]) -> dict[float, Run]:
    """Returns a run for each rate that the league's search asks for."""
    knobs = {"rate": Knob(START, RATES)}
    search, runs = _search.Search(1, {"rate": START}, knobs), {}
    records: list[_leads.Run] = []
    while trial := search.next_trial(records):
        made = runs[trial.values["rate"]] = attempt(**trial.values)
        records.append(trial._asdict() | {"score": made.loss, "seconds": made.seconds})
    return runs


def race(library: str, folder: str) -> None:
    setup, recipe = blocks(library)[:2]
    target = -math.inf  # Adam's loss, once it has run.
    for name, tx in ("Adam", "optax.adam(1.0)"), ("kfac", r"kfac_lite.kfac(1.0, \1)"):
        line = f"tx = decayed({tx}, rate, steps)"
        code = re.sub(r"tx = kfac_lite\.kfac\([^,]+, (.*)\)", line, recipe)
        attempt = functools.partial(run, setup, code, decayed=decayed)
        forget_programs(folder)
        runs = tune(attempt)
        rate, compiling = min(runs, key=lambda x: runs[x].loss), runs[START].compiling
        if rate in (RATES[0], RATES[-1]):
            raise RuntimeError(f"{name}'s best rate in {library} is at the edge.")
        # The first run's time includes what the library does once in a process.
        best = attempt(rate=rate) if rate == START else runs[rate]
        losses = ", ".join(f"{x:g}: {runs[x].loss:.5g}" for x in sorted(runs))
        print(f"{library}, {name}: losses by rate are {losses}")
        label = f"{library}, {name} at {rate:g}"
        report(label, best, compiling)
        for share in SHARES if best.loss <= target else ():
            report(label, short := attempt(share, rate=rate), compiling)
            if short.loss > target:
                break
        target = best.loss


def race_reconfiguration(folder: str) -> None:
    setup, _, ours = blocks("NetKet")
    forms = "on_the_fly=True", "on_the_fly=False"
    recipes = {"gauss_newton": ours} | {x: VMC_SR.format(x) for x in forms}
    for alpha in 4, 16:
        wider = setup.replace("alpha=4", f"alpha={alpha}")
        for name, recipe in recipes.items():
            forget_programs(folder)
            compiling = run(wider, recipe, 0.01).compiling
            report(f"SR, alpha={alpha}, {name}", run(wider, recipe, 0.5), compiling)


def report(label: str, run: Run, compiling: float) -> None:
    print(
        f"{label}: {run.loss:.5g} after {run.steps} steps and {run.seconds:.2f} s, "
        f"besides {compiling:.1f} s to compile",
        flush=True,
    )


def main(races: list[str]) -> None:
    if unknown := set(races) - {*RACES, "SR"}:
        sys.exit(f"There is no race {min(unknown)!r}. Choose from {(*RACES, 'SR')}.")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.monitoring.register_scalar_listener(functools.partial(COMPILING, 1))
    jax.monitoring.register_event_duration_secs_listener(
        functools.partial(COMPILING, -1)
    )
    with tempfile.TemporaryDirectory() as folder:
        # NetKet comes last, since importing it turns on float64.
        for library in (x for x in RACES if x in races):
            race(library, folder)
        if "SR" in races:
            race_reconfiguration(folder)


if __name__ == "__main__":
    main(sys.argv[1:] or [*RACES, "SR"])
