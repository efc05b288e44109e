"""The reason for the pin on apache-tvm-ffi."""

import subprocess
import sys


def test_tensorize_does_not_crash_with_the_installed_ffi():
    """Later releases end the process with a segmentation fault, so it runs in another."""
    command = [sys.executable, "-m", "tilewright", "show", "--assembly", "matmul", "8x16:16x32"]
    assert subprocess.run(command, capture_output=True).returncode == 0
