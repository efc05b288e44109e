"""The ways in which a candidate fails that a worker must tell apart."""

from tilewright.problems.errors import TilewrightError


class WrongResultError(TilewrightError):
    """A kernel's output is not what the reference allows."""


class BrokenDeviceError(TilewrightError):
    """The process can run nothing more, as after a CUDA fault, and must be replaced."""
