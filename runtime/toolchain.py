"""The C compiler, which links kernels and builds the runtime."""

import os
import platform
import shlex
import subprocess
from pathlib import Path

from tilewright.problems.errors import TilewrightError
from tilewright.targets import affinity

RUNTIME = Path(__file__).with_name("c")
C_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fopenmp", "-fno-semantic-interposition")
# OpenMP's threads and the fork handler outlive any dlclose, so the code under them must too.
RUNTIME_LINK_FLAGS = ("-shared", "-Wl,-z,nodelete,-z,noexecstack,--as-needed", "-ldl", "-lm")


def run(tool: str, *arguments: str | Path, cwd: Path, architecture: str | None = None) -> str:
    """Run `cc` or one of binutils: the host's ($CC, $AR...), or Debian's cross tool."""
    if architecture in (None, platform.machine()):
        command = shlex.split(os.environ.get(tool.upper()) or tool)
    else:
        command = [f"{architecture}-linux-gnu-{'gcc' if tool == 'cc' else tool}"]
    try:
        with affinity.unpinned():
            done = subprocess.run([*command, *arguments], cwd=cwd, capture_output=True, text=True)
    except OSError as error:
        raise TilewrightError(
            f"cannot run {command[0]} ({error.strerror}); install a C compiler with OpenMP"
        ) from None
    if done.returncode:
        raise TilewrightError(f"{command[0]} failed:\n{done.stderr.strip()}")
    return done.stdout
