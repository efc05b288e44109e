"""The error of a failed check, which can be imported without TVM."""

from tilewright.problems.errors import TilewrightError


class WrongResultError(TilewrightError):
    """A kernel's output is not what the reference allows."""
