"""Worker processes build a graph's later kernels into the cache."""

import subprocess

import pytest

from tilewright.problems import parse
from tilewright.schedules.composite import workers
from tilewright.schedules.composite.composer import Composer
from tilewright.targets import host


def test_a_worker_builds_from_the_end_of_the_list(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(workers, "_WORTH_SECONDS", 1e-12)
    monkeypatch.setattr(workers.affinity, "cpus", lambda: {0, 1})
    monkeypatch.setattr(subprocess.Popen, "kill", lambda _: None)  # So that it is waited for.
    problems = [parse(f"eltwise --alg=relu {n}") for n in (8, 16, 24)]
    machine = host.resolve("host", 1)
    with workers.helped(dict.fromkeys(problems), machine) as advance:
        advance()

    def not_cached(*_):
        raise LookupError

    composer = Composer(problems[0], machine, not_cached)
    assert composer.build(problems[2]).code
    with pytest.raises(LookupError):
        composer.build(problems[1])
