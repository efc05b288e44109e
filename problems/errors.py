"""The errors that users see. Each message names the cause and what would be accepted."""


class TilewrightError(Exception):
    """Base of every error that Tilewright raises on purpose."""


class InputError(TilewrightError, ValueError):
    """The caller's text, file or argument is wrong."""


class UnsupportedError(InputError):
    """The request is well formed, but Tilewright does not implement it."""


class ConflictError(InputError):
    """Each option is well formed, but oneDNN too would reject them together on this shape."""


class DeviceError(TilewrightError):
    """A GPU's driver reported a failure. After one within a kernel, this process cannot use it."""
