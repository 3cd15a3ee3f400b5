"""The errors that users are meant to read."""


class InputError(Exception):
    """Something the user gave is wrong. The message names the file, the place and the cause.

    The command line prints it without a traceback and exits 2.
    """


class UnreachableError(InputError):
    """A server does not answer. Unlike a refused password, this may pass."""
