"""The flags that the benchmarks share, and what every command does around its work."""

import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from benchmarks import _records, _runner, jobs
from benchmarks._budget import Budget
from benchmarks.jobs.job import Job, Paths
from examples import files
from examples.errors import UserError, check_choice

FLAGS = flags.FLAGS
# These flags choose the jobs and their data.
JOBS = ("races", "size", *Paths._fields)
_RACES = ", ".join([*jobs.NAMES, *jobs.GROUPS])
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "races": (flags.DEFINE_list, "league", f"Any of {_RACES}, or a job's file."),
    "size": (flags.DEFINE_string, None, "full or small. By default small on a CPU."),
    "data_dir": (flags.DEFINE_string, None, "MNIST's IDX files. By default a subset."),
    "text": (flags.DEFINE_string, None, "Tiny Shakespeare. By default its beginning."),
    "league_data": (flags.DEFINE_string, None, "The folder of the league's data."),
    "optimizers": (flags.DEFINE_list, "", "If there are none, all that are set up."),
    "settings": (
        flags.DEFINE_string,
        None,
        "In place of benchmarks/settings/SIZE.json.",
    ),
    "output": (flags.DEFINE_string, "runs/benchmarks", "The folder for the results."),
    "budget": (flags.DEFINE_float, "inf", "Seconds to spend on runs."),
    "lock": (flags.DEFINE_string, None, "A file, by which commands take turns to run."),
    "threads": (flags.DEFINE_integer, 1, "Programs to compile at once."),
    "seeds": (flags.DEFINE_integer, 3, "How many seeds each optimizer races."),
}
flags.disclaim_key_flags()  # So --help lists these flags as the command's own.


def define_flags(*names: str, **defaults: Any) -> None:
    """Defines the shared flags that are named. A keyword changes one's default."""
    for name in (*names, *defaults):
        define, default, meaning = _FLAGS[name]
        define(name, defaults.get(name, default), meaning)
        if name in ("budget", "threads", "seeds"):
            flags.register_validator(name, lambda x: x > 0, "It must be positive.")


def size() -> str:
    chosen = FLAGS.size or ("small" if jax.default_backend() == "cpu" else "full")
    check_choice("--size", chosen, jobs.SIZES)
    return chosen


def budget() -> Budget:
    return Budget(FLAGS.budget, FLAGS.lock)


def settings_path() -> Path:
    return Path(FLAGS.settings or Path(__file__).parent / f"settings/{size()}.json")


def load_jobs() -> list[Job]:
    races = [x for race in FLAGS.races for x in jobs.GROUPS.get(race, [race])]
    for race in races or [""]:
        if not (race.endswith(".py") and Path(race).is_file()):
            check_choice("--races", race, [*jobs.NAMES, "a job's file"])
    paths = Paths(*(FLAGS[name].value for name in Paths._fields))
    return [jobs.load(race, size(), paths) for race in dict.fromkeys(races)]


def output(name: str) -> Path:
    """Returns the path for a record. Its folder is made now, to fail early."""
    return files.make_folder(FLAGS.output, "--output") / f"{name}.json"


def record(command: str, **fields: Any) -> dict[str, Any]:
    """Returns a record that says how it was made."""
    line = shlex.join(["python", "-m", f"benchmarks.{command}", *sys.argv[1:]])
    return {"size": size(), "command": line, "machine": _records.machine(), **fields}


def compile_all(runners: Sequence[_runner.Runner]) -> list[_runner.Runner]:
    """Compiles, and returns the runners that fail, so that the others can go on."""
    began = time.monotonic()
    errors = _runner.compile_all(runners, FLAGS.threads)
    print(f"Compiled {len(runners) - len(errors)} in {time.monotonic() - began:.0f} s.")
    for runner, error in errors.items():
        print(f"{runner} does not compile. {type(error).__name__}: {error}")
    for job in dict.fromkeys(runner.job for runner in runners):
        job.score(job.params(0), job.data)  # So a turn on the device compiles nothing.
    return list(errors)


def check_compiled(failed: Sequence[_runner.Runner]) -> None:
    if failed:
        raise UserError(
            f"{', '.join(map(str, failed))} did not compile, for the reasons above. "
            "Everything else is saved."
        )
