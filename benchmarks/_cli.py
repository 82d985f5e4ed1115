"""The flags that the benchmarks share, and what every command does around its work."""

import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from benchmarks import _runner, _settings, _workloads
from examples._errors import UserError

_FLAGS: dict[str, tuple[Any, ...]] = {
    "races": (flags.DEFINE_list, list(_workloads.RACES), "The races, with commas."),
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
    "restart": (
        flags.DEFINE_bool,
        False,
        "Forget the chosen optimizers' runs, and search again from their settings.",
    ),
}


def parse(argv: Sequence[str], about: str | None, names: str, **defaults: Any) -> Any:
    """Parses the flags in `names`, and fills in the size and the settings' path."""
    values: Any = flags.FlagValues()
    for name in names.split():
        define, default, meaning = _FLAGS[name]
        if name in defaults:
            default, meaning = defaults[name], meaning.split(" By default")[0]
        define(name, default, meaning, flag_values=values)
    if {"--help", "-help", "-h"} & set(argv[1:]):
        print(f"{about}{values.get_help(include_special_flags=False)}")
        sys.exit()
    try:
        _, *stray = values(list(argv))
    except flags.Error as error:
        raise UserError(f"{error}\nSee --help.") from error
    if stray:
        raise UserError(f"Unexpected argument {stray[0]!r}. See --help for the flags.")
    for name in ("budget", "threads", "seeds"):
        if name in values and not values[name].value > 0:
            raise UserError(f"--{name} must be positive, not {values[name].value}.")
    if "races" in values:
        values.races = list(dict.fromkeys(values.races))
        for race in values.races or [""]:
            _check_choice("--races", race, _workloads.RACES)
    if "size" in values:
        values.size = values.size or _workloads.default_size()
        _check_choice("--size", values.size, _workloads.SIZES)
    if "settings" in values:
        values.settings = values.settings or str(_settings.committed(values.size))
    return values


def workloads(values: Any) -> dict[str, _workloads.Workload]:
    return {
        race: _workloads.load(race, values.size, values.data_dir, values.text)
        for race in values.races
    }


def output(values: Any, name: str) -> Path:
    """A file in --output. The folder is made now, so that a bad one fails early."""
    folder = Path(values.output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make {folder}: {error.strerror}. Give --output another folder."
        ) from error
    return folder / name


def compile_all(
    runners: Sequence[_runner.Runner], threads: int, score: bool = True
) -> dict[_runner.Runner, str]:
    """Compiles, and returns a line for each runner that fails. The others can go on."""
    began = time.monotonic()
    errors = _runner.compile_all(runners, threads, score)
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


def _check_choice(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{flag} cannot be {value!r}. Use {', '.join(choices)}.")
