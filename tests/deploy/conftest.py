import os
import subprocess

import pytest

import tilewright as tw
from tilewright.targets import host


@pytest.fixture(scope="session")
def run():
    """Run a command that must succeed, and give what it printed."""

    def run(*command, **environment):
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """A bundle for the host's lowest and highest targets. interface.c knows its problems."""
    folder = tmp_path_factory.mktemp("export") / "bundle"
    problems = [
        "matmul --bia-dt=f32 --attr-post-ops=relu 100x256:256x300",
        "matmul --dt=u8:s8:f32 --attr-scales=src:common:0.5 --wtag=ba 8x8:8x8",
        "matmul --dt=f16 8x8:8x8",
        "eltwise --alg=relu 1000",
        *tw.row_range("matmul 1x32:32x32", 1, 16),
    ]
    lowest = host.runnable_targets()[0]
    tw.export(map(tw.problem, problems), folder, targets=[lowest.name, "host"], threads=2)
    return folder
