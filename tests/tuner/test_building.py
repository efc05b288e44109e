"""Workers share the building of many kernels."""

import pytest

from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.tuner.measure import building


def test_only_what_fails_in_a_worker_is_built_again_to_raise_its_error(monkeypatch):
    monkeypatch.setattr(building, "_KERNELS_A_WORKER", 1)
    monkeypatch.setattr(host, "default_threads", lambda: 2)
    machine, problems = host.resolve("host", 1), [parse(f"eltwise --alg=relu {n}") for n in (8, 9)]
    jobs = [(p, machine, default_config(p, machine), f"code{i}_") for i, p in enumerate(problems)]
    bad, here = (problems[0], machine, Config({"schedule": "gemm"}), "bad_"), []
    build = building.first_build.build
    monkeypatch.setattr(building.first_build, "build", lambda *job: here.append(job) or build(*job))
    with pytest.raises(UnsupportedError, match="schedule gemm does not take"):
        building.build_all([*jobs, bad])
    assert here == [bad]
