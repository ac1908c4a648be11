class Error(OSError):
    """Anything that the command would report as an error."""


class NotFound(Error, FileNotFoundError):
    """There is no such name, version or file."""
