"""Runs the examples' and benchmarks' commands inside the tests' own process."""

import contextlib
import io
import sys
from unittest import mock

from absl import app, flags, logging

from examples import cli
from examples.errors import UserError


def run(module, *arguments, main=None):
    """Runs `python -m MODULE ARGUMENTS`, and returns what its `main` does.

    A mistake that ends the command, in absl or afterwards, is raised as a `UserError`.
    """
    own, results, errors = set(), [], io.StringIO()

    def define_flags():
        before = set(flags.FLAGS)
        try:
            module.define_flags()
        finally:
            own.update(set(flags.FLAGS) - before)

    def parse(main):
        # The real `app.run` also takes over the process's logging and signals.
        with contextlib.redirect_stderr(errors):
            argv = app.parse_flags_with_usage(sys.argv)
        main(argv)

    verbosity = logging.get_verbosity()
    try:
        with (
            mock.patch("sys.argv", [module.__name__, *map(str, arguments)]),
            mock.patch("absl.app.run", parse),
        ):
            cli.run(define_flags, lambda: results.append((main or module.main)()))
    except SystemExit as stop:
        if isinstance(stop.__context__, UserError | KeyboardInterrupt):
            raise stop.__context__ from None
        raise UserError(errors.getvalue()) from stop
    finally:
        logging.set_verbosity(verbosity)
        for name in own | {x for x in flags.FLAGS if x.startswith("config.")}:
            delattr(flags.FLAGS, name)
    return results[0]
