"""The two ways in which input can be wrong."""


class UserError(Exception):
    """A mistake that the user can mend. The command prints the message and exits with status 2."""


class UnusableRow(Exception):
    """A row that parses but cannot be trained on. It is skipped, and counted under the message."""
