"""The one kind of error that the examples and benchmarks report without a traceback."""

from collections.abc import Collection


class UserError(Exception):
    """A flag, file or setting is wrong. The message names the cause and the fix."""


def check_choice(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{flag} cannot be {value!r}. Use {', '.join(choices)}.")
