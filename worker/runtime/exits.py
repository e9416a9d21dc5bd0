"""Errors that end the process. Their message is shown without a traceback."""


class ExitError(Exception):
    """A failure that a restart may cure."""

    code = 1


class ConfigError(ExitError):
    """A failure that only the operator can cure. The message names the setting."""

    code = 2
