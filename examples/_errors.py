"""The one kind of error that the examples report without a traceback."""


class UserError(Exception):
    """A flag, file or setting is wrong. The message names the cause and the fix."""
