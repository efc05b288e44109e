"""The back end keeps packed weights while they are unchanged, and never after."""

import ctypes
import mmap
import os
import time

import numpy as np
import pytest

from support import machine_or_skip

torch = pytest.importorskip("torch")

from tilewright.frontends.pytorch import packing, pages, runner  # noqa: E402
from tilewright.frontends.pytorch.calls import HostKernel  # noqa: E402
from tilewright.frontends.pytorch.weights import Watch  # noqa: E402

SIZE = 128  # The weights take whole pages and parts of two more.
X = torch.ones(2, SIZE)
PLACES = (0, SIZE * SIZE // 2, SIZE * SIZE - 1)


@pytest.fixture(scope="module")
def compiled():
    """Runs any layer through one traced graph, as modules that differ only in weights are."""
    torch._dynamo.reset()
    return lambda layer, **options: torch.compile(
        layer, backend="tilewright", fullgraph=True, options={"db": None, **options}
    )


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    monkeypatch.setattr(packing, "_PAUSE_SECONDS", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["userfaultfd", "pagemap"])
def proof(request, monkeypatch):
    """What the system offers: all that this one does, or what a container leaves of it."""
    process = pages._process(os.getpid())
    if request.param == "pagemap":
        monkeypatch.setattr(process, "faults", None)
    elif process.faults is None:
        pytest.skip("this system does not offer asynchronous write protection")
    return request.param


@pytest.fixture
def packs(monkeypatch):
    calls, pack = [], HostKernel.pack
    monkeypatch.setattr(HostKernel, "pack", lambda *a, **k: calls.append(1) or pack(*a, **k))
    return calls


def linear(weight=None):
    layer = torch.nn.Linear(SIZE, SIZE, bias=False)
    if weight is not None:
        layer.weight = torch.nn.Parameter(weight.view(SIZE, SIZE))
    return layer


def mapped(path, shared=False):
    """At an offset, as in a checkpoint."""
    torch.randn(SIZE * SIZE + 16).numpy().tofile(path)
    time.sleep(0.03)  # Until a write would change the file's times.
    return torch.from_file(str(path), shared, SIZE * SIZE + 16)[16:]


MEMORIES = {
    "heap": lambda _: torch.randn(SIZE * SIZE),
    "shared": lambda _: torch.randn(SIZE * SIZE).share_memory_(),
    "numpy": lambda _: torch.from_numpy(torch.randn(SIZE * SIZE).numpy().copy()),
    "private file": mapped,
    "shared file": lambda path: mapped(path, shared=True),
}


def agree(fast, layer):
    for _ in range(3):
        torch.testing.assert_close(fast(X), layer(X), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_route_of_writing_is_seen(compiled, proof, memory, tmp_path):
    layer = linear(MEMORIES[memory](tmp_path / "weights"))
    weight, fast = layer.weight.detach().view(-1), compiled(layer)
    state, array, exported = layer.state_dict(), weight.numpy(), np.from_dlpack(weight)
    raw = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())

    def system_call(at, value):
        with open(tmp_path / "value", "w+b", buffering=0) as file:
            file.write(np.float32(value).tobytes())
            os.preadv(file.fileno(), [array[at : at + 1]], 0)

    routes = [
        layer.weight.data.view(-1).__setitem__,
        state["weight"].view(-1).__setitem__,
        array.__setitem__,
        exported.__setitem__,
        raw.__setitem__,
        system_call,
    ]
    agree(fast, layer)
    for value, write in enumerate(routes, 10):
        for at in PLACES:
            write(at, value)
            agree(fast, layer)


@pytest.mark.parametrize("memory", ["heap", "private file"])
def test_unchanged_weights_are_packed_once(compiled, proof, memory, packs, tmp_path):
    layer = linear(MEMORIES[memory](tmp_path / "weights"))
    if memory == "private file":
        try:
            pages._File("", str(tmp_path / "weights"), (tmp_path / "weights").stat().st_ino)
        except OSError:
            pytest.skip("this file system's times prove nothing")
    fast = compiled(layer)
    agree(fast, layer)
    layer.weight.detach().numpy().sum()  # Taking them for writing is no write.
    agree(fast, layer)
    assert len(packs) == (0 if (proof, memory) == ("pagemap", "heap") else 1)


@pytest.mark.parametrize("through", ["write", "a later mapping", "an earlier mapping"])
def test_rewriting_a_mapped_file_is_seen(compiled, proof, through, tmp_path):
    layer = linear(mapped(path := tmp_path / "weights"))
    fast, middle, before = compiled(layer), PLACES[1], layer(X)
    if through == "an earlier mapping":
        other = np.memmap(path, np.float32, "r+")
        other[middle] = 0  # Further writes to the page change none of the file's times.
        time.sleep(0.03)
    agree(fast, layer)
    if through == "write":
        with path.open("r+b") as file:
            file.seek(4 * middle)
            file.write(np.float32(50).tobytes())
    else:
        other = np.memmap(path, np.float32, "r+") if through == "a later mapping" else other
        other[middle] = 50
    assert (layer(X) - before).max() > 40
    agree(fast, layer)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_process_writes_shared_weights(compiled):
    memory = mmap.mmap(-1, 4 * SIZE * SIZE)
    layer = linear(torch.frombuffer(memory, dtype=torch.float32))
    agree(fast := compiled(layer), layer)
    if (child := os.fork()) == 0:
        np.frombuffer(memory, np.float32)[PLACES[1]] = 7
        os._exit(0)
    os.waitpid(child, 0)
    assert fast(X).max() == 7


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_trust_its_parents_pages(proof, tmp_path):
    weight = mapped(tmp_path / "weights")
    try:
        watch = Watch([weight])
    except OSError:
        pytest.skip("this file system's times prove nothing")
    watch.copies([weight])
    array = weight.numpy()
    if (child := os.fork()) == 0:
        array[PLACES[1]] = 7
        os._exit(watch.unchanged())
    assert os.waitpid(child, 0)[1] == 0
    assert watch.unchanged()


def test_two_graphs_both_see_one_write(compiled, proof):
    layer = linear()
    first, second = compiled(layer), compiled(layer, winograd=True)
    for _ in range(2):
        agree(first, layer)
        agree(second, layer)
        layer.weight[SIZE // 2] += 1


@pytest.mark.parametrize("step", [(runner, "compile"), (HostKernel, "pack"), (Watch, "copies")])
def test_a_write_during_a_build_or_a_pack_is_seen(compiled, step, monkeypatch):
    layer, new, original = linear(), linear(), getattr(*step)
    fast = compiled(layer, threads=1)

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        layer.load_state_dict(new.state_dict())
        return result

    with monkeypatch.context() as patched:
        patched.setattr(*step, interrupted)
        fast(X)
    agree(fast, layer)


def test_offloading_and_reused_addresses(compiled, proof):
    layer = linear()
    fast, storage = compiled(layer), layer.weight.untyped_storage()
    for _ in range(3):
        agree(fast, layer)
        storage.resize_(0)
        storage.resize_(4 * SIZE * SIZE)
        layer.weight.normal_()
    for _ in range(3):
        fast = layer = None
        layer = linear()
        agree(compiled(layer), layer)


def test_inference_tensors(compiled):
    with torch.inference_mode():
        agree(fast := compiled(layer := linear()), layer)
        layer.weight.mul_(2)
        agree(fast, layer)


def test_frozen_weights_are_packed_once_wherever_they_lie(compiled, packs):
    layer = linear().share_memory()
    agree(fast := compiled(layer, freeze=True), layer)
    assert len(packs) == 1
    layer.weight = linear().weight
    agree(fast, layer)


@pytest.mark.gpu
def test_weights_on_a_gpu(compiled):
    machine_or_skip("cuda")
    layer, x = linear().cuda().half(), X.cuda().half()
    fast, alias = compiled(layer), torch.from_dlpack(layer.weight.detach())
    for _ in range(3):
        torch.testing.assert_close(fast(x), layer(x), atol=2e-2, rtol=1e-2)
        alias.mul_(2)
    assert layer.weight.untyped_storage().resizable()
