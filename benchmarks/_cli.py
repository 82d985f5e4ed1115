"""The flags that the benchmarks share, and what every command does around its work."""

import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from benchmarks import _runner, _settings, jobs
from benchmarks.jobs.job import Job, Paths
from examples import _cli
from examples._errors import UserError

_FLAGS: dict[str, tuple[Any, ...]] = {
    "races": (
        flags.DEFINE_list,
        list(jobs.CLASSIC),
        f"With commas: {', '.join([*jobs.NAMES, *jobs.GROUPS])}, or a job's file.",
    ),
    "problems": (flags.DEFINE_list, ["poisson", "lih"], "The problems, with commas."),
    "optimizers": (
        flags.DEFINE_list,
        [],
        "The optimizers, with commas. By default all that are set up and installed.",
    ),
    "step_rules": (
        flags.DEFINE_list,
        [],
        "Values of step_rule to time, with commas. By default each optimizer's own.",
    ),
    "size": (flags.DEFINE_string, None, "full or small. By default small on a CPU."),
    "data_dir": (flags.DEFINE_string, None, "MNIST's IDX files. By default a subset."),
    "text": (flags.DEFINE_string, None, "Tiny Shakespeare. By default its beginning."),
    "league_data": (flags.DEFINE_string, None, "The folder of the league's data."),
    "corpus": (flags.DEFINE_string, None, "A UTF-8 text for the language models."),
    "qm9": (flags.DEFINE_string, None, "The folder of qm9pack's CSV files."),
    "settings": (
        flags.DEFINE_string,
        None,
        "The file of tuned settings. By default benchmarks/settings/SIZE.json.",
    ),
    "output": (flags.DEFINE_string, "runs/benchmarks", "The folder for the results."),
    "budget": (
        flags.DEFINE_float,
        float("inf"),
        "Seconds to spend, compiling included. No run starts that would end later.",
    ),
    "threads": (
        flags.DEFINE_integer,
        1,
        "Programs to compile at once. More than 1 may disturb their choice of kernels.",
    ),
    "seeds": (flags.DEFINE_integer, 3, "How many seeds each optimizer races."),
    "swap": (flags.DEFINE_bool, False, "Ablate the optimizer that is given no loss."),
    "restart": (
        flags.DEFINE_bool,
        False,
        "Forget the chosen optimizers' runs, and search again from their settings.",
    ),
}


def parse(argv: Sequence[str], about: str | None, names: str, **defaults: Any) -> Any:
    """Parses the flags in `names`, where DATA stands for those that choose jobs."""
    values: Any = flags.FlagValues()
    for name in names.replace(
        "DATA", " ".join(["races", "size", *Paths._fields])
    ).split():
        define, default, meaning = _FLAGS[name]
        if name in defaults:
            default, meaning = defaults[name], meaning.split(" By default")[0]
        define(name, default, meaning, flag_values=values)
    _cli.show_help(argv, about, values)
    _cli.read_flags(argv, values)
    for name in ("budget", "threads", "seeds"):
        if name in values and not values[name].value > 0:
            raise UserError(f"--{name} must be positive, not {values[name].value}.")
    if "races" in values:
        races = (x for race in values.races for x in jobs.GROUPS.get(race, [race]))
        values.races = list(dict.fromkeys(races))
        for race in values.races or [""]:
            if not (race.endswith(".py") and Path(race).is_file()):
                _cli.check_choice("--races", race, [*jobs.NAMES, "a job's file"])
    if "size" in values:
        on_cpu = jax.default_backend() == "cpu"
        values.size = values.size or ("small" if on_cpu else "full")
        _cli.check_choice("--size", values.size, jobs.SIZES)
    if "settings" in values:
        values.settings = values.settings or str(_settings.committed(values.size))
    return values


def load_jobs(values: Any) -> list[Job]:
    paths = Paths(*(values[name].value for name in Paths._fields))
    return [jobs.load(race, values.size, paths) for race in values.races]


def new_file(values: Any, flag: str, name: str) -> Path:
    """A file in the folder that `flag` names, which is made now to fail early."""
    folder = Path(values[flag].value).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make {folder}: {error.strerror}. Give --{flag} another folder."
        ) from error
    return folder / name


def compile_all(
    runners: Sequence[_runner.Runner], threads: int
) -> dict[_runner.Runner, str]:
    """Compiles, and returns a line for each runner that fails. The others can go on."""
    began = time.monotonic()
    errors = _runner.compile_all(runners, threads)
    say(f"Compiled {len(runners) - len(errors)} in {time.monotonic() - began:.0f} s.")
    for runner, error in errors.items():
        say(f"{runner} does not compile. {type(error).__name__}: {error}")
    return {
        runner: f"{type(error).__name__}: {error}".splitlines()[0]
        for runner, error in errors.items()
    }


def check_compiled(errors: dict[_runner.Runner, str]) -> None:
    if errors:
        raise UserError(
            f"{', '.join(map(str, errors))} did not compile, for the reasons above. "
            "Everything else is saved."
        )


def command(name: str, argv: Sequence[str]) -> str:
    return shlex.join(["python", "-m", f"benchmarks.{name}", *argv[1:]])


def say(line: str) -> None:
    print(line, flush=True)


def run(main: Callable[[Sequence[str]], None]) -> None:
    """Ends with a message, not a traceback, on a mistake or Ctrl-C."""
    try:
        main(sys.argv)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The finished runs are saved.", file=sys.stderr)
        sys.exit(130)
