"""A worker process: `python -m tilewright.tuner.measure.worker CONNECTION PARENT [CORE...]`."""

import ctypes
import os
import pkgutil
import resource
import signal
import sys
from multiprocessing.connection import Connection

from tilewright.problems.errors import DeviceError, TilewrightError, UnsupportedError
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.measure.pool import Failure

_PR_SET_PDEATHSIG = 1
_REASON_LENGTH = 400


def main(descriptor: int, parent: int, *cores: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if cores:
        os.sched_setaffinity(0, cores)
    # Import TVM now, while the coordinator plans. It would load PyTorch too, in thrice the time.
    sys.modules["torch"] = None  # type: ignore[assignment]
    pkgutil.resolve_name(f"{__package__}.jobs")
    del sys.modules["torch"]
    connection: Connection[object, tuple[str, tuple[object, ...]]] = Connection(descriptor)
    connection.send(None)
    while True:
        connection.send(_answer(*connection.recv()))


def _answer(function: str, arguments: tuple[object, ...]) -> object:
    try:
        return pkgutil.resolve_name(function)(*arguments)
    except OSError as error:  # Such as a full disk, which is not the candidate's fault.
        return OSError(str(error))
    except Exception as error:
        statuses = {
            WrongResultError: "wrong",
            UnsupportedError: "unsupported",
            DeviceError: "crashed",
        }
        status = next((s for kind, s in statuses.items() if isinstance(error, kind)), "failed")
        ours = isinstance(error, TilewrightError)
        reason = str(error) if ours else f"{type(error).__name__}: {error}"
        return Failure(status, ", ".join([_one_line(reason), *getattr(error, "__notes__", ())]))


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:_REASON_LENGTH]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
