"""The failures that a command reports as one message, without a traceback."""


class ReloomError(Exception):
    exit_status = 1


class UserError(ReloomError):
    """Something the user can mend. The message names the cause and the remedy."""

    exit_status = 2


class RunError(ReloomError):
    """The run itself failed. Its last good checkpoint is intact."""
