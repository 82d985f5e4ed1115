"""The flags that all examples share, and how a command starts and ends."""

import importlib.util
import io
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from absl import app, flags, logging
from flax import traverse_util
from ml_collections import ConfigDict, config_flags

from examples import devices
from examples.errors import UserError, check_choice

FLAGS = flags.FLAGS
OPTIMIZERS = ("kfac", "adam", "sgd")
_EXTRA = ("matplotlib", "orbax", "safetensors", "tensorboard", "tokenizers", "tqdm")
flags.disclaim_key_flags()  # So --help lists these flags as the example's own.


def config(**fields: Any) -> ConfigDict:
    """Returns an example's config: its own fields, and those that every run reads."""
    return ConfigDict({"eval_every": 50, "seed": 0, **fields})


def define_flags(
    config: ConfigDict,
    steps: int,
    optimizers: Sequence[str] = OPTIMIZERS,
    many_devices: bool = True,
) -> None:
    """`config` holds the defaults of the flags --config.NAME."""
    names = ", ".join(optimizers)
    flags.DEFINE_list("optimizer", "kfac", f"One of {names}, or several with commas.")
    flags.DEFINE_integer("steps", steps, "Steps for each optimizer.", lower_bound=1)
    flags.DEFINE_string("workdir", None, "Folder for plots and any checkpoints.")
    if many_devices:
        flags.DEFINE_bool("all_devices", False, "Split each batch over all devices.")
    flags.register_validator(
        "optimizer", lambda x: x and set(x) <= set(optimizers), f"Use {names}."
    )
    flags.register_validator("workdir", lambda x: x != "", "Name a folder.")
    known = fields(config)
    listing = "\n".join(f"--config.{name}={value}" for name, value in known.items())
    for argument in sys.argv[1:]:
        match = re.match(r"--?(?:no)?config\b\.?([^=]*)", argument)
        if match and match[1] not in known:
            raise UserError(f"{argument} sets no config field. They are:\n{listing}")
    config_flags.DEFINE_config_dict("config", config, "Set a field by --config.NAME=X.")
    flags.declare_key_flag("config")


def start(**choices: Any) -> ConfigDict:
    """Joins any other hosts, and returns the config once it is checked.

    Each keyword lists the values that the config's field of that name may have.
    """
    for name, value in fields(FLAGS.config).items():
        if name in choices:
            check_choice(f"--config.{name}", value, choices[name])
        if isinstance(value, bool | str):
            continue
        if isinstance(value, tuple):
            valid = bool(value) and all(type(n) is int and n > 0 for n in value)
            wanted = "positive integers with commas between them"
        elif name in ("seed", "weight_decay"):
            valid, wanted = 0 <= value < 2**32, "at least 0 and below 2**32"
        else:
            valid, wanted = 0 < value < math.inf, "a positive number"
        if not valid:
            raise UserError(f"--config.{name} must be {wanted}, not {value}.")
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"The examples need {', '.join(missing)}. "
            "In the checkout, run: pip install -e '.[examples]'"
        )
    if getattr(FLAGS, "all_devices", False):
        devices.join_hosts()
    return FLAGS.config


def fields(config: ConfigDict) -> dict[str, Any]:
    """Returns the config's values under their dotted names."""
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def run(define: Callable[[], None], main: Callable[[], Any]) -> None:
    """Runs a command. A mistake or Ctrl-C ends it with a message, not a traceback."""

    def after_parsing(argv: Sequence[str]) -> None:
        if len(argv) > 1:
            raise UserError(f"Unexpected argument {argv[1]!r}. See --help.")
        if not FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # Or Orbax logs every file.
        main()

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        define()
        app.run(after_parsing)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Whatever was saved is kept.", file=sys.stderr)
        sys.exit(130)
