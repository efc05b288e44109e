import platform

import pytest

from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets import host

HASWELL = "avx2 fma f16c bmi2"
ICE_LAKE = f"{HASWELL} avx512f avx512bw avx512dq avx512vl avx512_vnni"
SAPPHIRE_RAPIDS = f"{ICE_LAKE} avx512_bf16 amx_tile amx_bf16 amx_int8"


@pytest.fixture
def cpu(monkeypatch):
    def pretend(flags, tiles=None):
        info = {"model name": "Xeon", "cpu family": "6", "model": "143", "flags": flags}
        monkeypatch.setattr(host, "_cpuinfo", lambda: info)
        monkeypatch.setattr(host, "_request_tiles", lambda: tiles)
        monkeypatch.setattr(platform, "machine", lambda: "x86_64")

    return pretend


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        (HASWELL, "avx2"),
        (f"{HASWELL} avx_vnni", "avx2_vnni"),
        (ICE_LAKE, "avx512_vnni"),
        (f"{ICE_LAKE} avx_vnni", "avx512_vnni"),
        (SAPPHIRE_RAPIDS, "amx"),
    ],
)
def test_host_is_the_highest_target(cpu, flags, target):
    cpu(flags)
    machine = host.resolve()
    assert (machine.model, machine.target.name) == ("Xeon (family 6 model 143)", target)
    assert host.fallback_reason() is None


def test_amx_without_permission_falls_back_and_says_why(cpu):
    cpu(SAPPHIRE_RAPIDS, tiles="Linux did not permit AMX")
    assert host.resolve().target.name == "avx512_bf16"
    assert "permit" in host.fallback_reason()
    with pytest.raises(UnsupportedError, match="permit"):
        host.resolve("amx")


def test_a_target_that_the_host_lacks_is_only_for_export(cpu):
    cpu(HASWELL)
    with pytest.raises(UnsupportedError, match=r"lacks avx512bw.*use avx2"):
        host.resolve("avx512")
    with pytest.raises(UnsupportedError, match="aarch64"):
        host.resolve("neon")
    assert host.resolve("neon", runnable=False).model == "generic neon"


def test_caches_that_read_as_zero_get_sane_sizes(monkeypatch):
    monkeypatch.setattr(host, "_cache_sizes", lambda: (0, 0, 0))
    machine = host.resolve()
    assert 16 << 10 <= machine.l1 < machine.l2 < machine.l3


def v1(folder, quota):
    return {f"cpu{folder}/cpu.cfs_quota_us": quota, f"cpu{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/a/b:c", {"a/b:c/cpu.max": "200000 100000", "a/cpu.max": "400000 100000"}, 2),
        ("0::/a/b/c", {"a/b/c/cpu.max": "600000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("2:cpuset:/a\n1:cpu:/\n0::/", v1("", "-1") | v1("/a", "50000"), 8),
        ("1:cpu,cpuacct:/a/b", v1("/a/b", "-1") | v1("/a", "100000"), 2),
        ("1:cpuacct,cpu:/docker/not-mounted", v1("", "25000"), 1),
    ],
)
def test_threads_follow_affinity_quota_and_environment(monkeypatch, groups, files, threads):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["/proc/self/cgroup"] = groups
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host.affinity, "cpus", lambda: set(range(8)))
    monkeypatch.setattr(host, "_read", lambda path: files.get(str(path), ""))
    assert host.default_threads() == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "5,1")
    assert host.default_threads() == 5


@pytest.mark.parametrize(
    ("target", "threads", "message"),
    [("sse", 1, "'sse'; use host, avx2"), ("host", 0, "threads is 0"), ("host", "2", "is '2'")],
)
def test_bad_requests_are_named(target, threads, message):
    with pytest.raises(InputError, match=message):
        host.resolve(target, threads)
