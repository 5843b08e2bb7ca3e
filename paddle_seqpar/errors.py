"""The errors that the commands print as one line, with no traceback."""


class UsageError(ValueError):
    """Something the user gave is wrong. The message says what was given, what is allowed and what to change."""


class StorageError(OSError):
    """A disk could not take or give back our data."""


class CommunicationError(RuntimeError):
    """Another rank died, failed or did not answer in time. The cause is in that rank's output."""
