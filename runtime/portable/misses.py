"""The workload file of problems that were asked for, but never tuned for this machine."""

import os
import warnings


def note(problem: str) -> None:
    """Append a problem's text to `$TILEWRIGHT_MISSES`, if set. A failure stops no one's call."""
    if path := os.environ.get("TILEWRIGHT_MISSES"):
        try:
            with open(path, "ab", buffering=0) as file:
                file.write(f"{problem}\n".encode())
        except OSError as error:
            warnings.warn(f"cannot note a miss in {path}: {error.strerror}", stacklevel=2)
