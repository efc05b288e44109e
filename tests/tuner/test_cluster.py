"""Tuning on a real Dask scheduler and workers, all on 127.0.0.1."""

import os
import signal
import threading
import time
from itertools import pairwise

import pytest

import tilewright as tw
from support.records import all_trials
from tilewright import deploy

distributed = pytest.importorskip("distributed")

TEXT = "matmul 32x48:48x64"


@pytest.fixture
def client(tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def set_cores(client, *counts):
    """Workers of one host differ in kind only by how many cores they have."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < max(counts):
        pytest.skip(f"needs {max(counts)} cores")
    for address, count in zip(client.nthreads(), counts, strict=True):
        client.run(os.sched_setaffinity, 0, cores[:count], workers=[address])


def test_each_kind_of_machine_is_tuned_for_itself_and_a_host_times_one_at_a_time(client, tmp_path):
    set_cores(client, 1, 2)
    db = tmp_path / "tuning.db"
    with distributed.get_task_stream(client) as stream:
        results = tw.tune(TEXT, db, trials=2, cluster=client.scheduler.address, progress=False)
    assert sorted((each.machine.threads, each.trials) for each in results) == [(1, 2), (2, 2)]
    for result in results:
        assert deploy.query(db, TEXT, threads=result.machine.threads).config == result.config
    steps = [step for task in stream.data for step in task["startstops"]]
    spans = sorted((step["start"], step["stop"]) for step in steps if step["action"] == "compute")
    assert len(spans) == 2 * (4 + 2)  # the rounds of a survey, a batch, and the finalists
    # Workers' clocks are set against the scheduler's only roughly; an overlap would last seconds.
    assert all(stop < start + 0.5 for (_, stop), (start, _) in pairwise(spans))


def test_a_lost_workers_trials_are_done_again(client, tmp_path):
    pids, killed = client.run(os.getpid), []

    def kill_the_first_to_work():
        deadline = time.monotonic() + 60
        while not killed and time.monotonic() < deadline:
            killed.extend(address for address, tasks in client.processing().items() if tasks)
            time.sleep(0.02)
        os.kill(pids[killed[0]], signal.SIGKILL)

    killer = threading.Thread(target=kill_the_first_to_work)
    killer.start()
    [result] = tw.tune(
        TEXT, tmp_path / "tuning.db", threads=1, trials=3, cluster=client, progress=False
    )
    killer.join()
    assert killed and (result.trials, result.failures) == (3, 0)
    assert all(trial.confirmed for trial in all_trials(tmp_path / "tuning.db"))
    with pytest.raises(tw.InputError, match="z80"), pytest.warns(match="left out"):
        tw.tune(TEXT, tmp_path / "tuning.db", target="z80", cluster=client, progress=False)


def test_what_is_not_a_cluster_is_refused(tmp_path):
    with pytest.raises(tw.InputError, match="address or a Dask client"):
        tw.tune(TEXT, tmp_path / "tuning.db", cluster=8786)
    assert not list(tmp_path.iterdir())
