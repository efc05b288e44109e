"""After any call, PyTorch's tensors are as eager PyTorch would leave them."""

import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright import deploy

torch = pytest.importorskip("torch")


def state(tensor):
    storage = tensor.untyped_storage()
    flags = storage.resizable(), tensor.is_shared(), tensor.is_inference()
    marked = torch._C._is_cow_tensor(tensor)
    return storage._cdata, torch._C._data_address(tensor), tensor._version, marked, *flags


def assert_ordinary(output):
    assert output._version == 0
    assert not output._is_view()
    output.detach().untyped_storage().resize_(0)


@pytest.mark.parametrize("memory", ["heap", "shared", "mapped"])
def test_a_compiled_model(memory, tmp_path):
    torch._dynamo.reset()
    model, x = torch.nn.Linear(128, 128), torch.ones(2, 128)
    if memory == "shared":
        model.share_memory()
    if memory == "mapped":
        torch.save(model.state_dict(), tmp_path / "model.pt")
        model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    before = list(map(state, (x, *model.parameters())))
    fast = torch.compile(model, backend="tilewright", options={"db": None})
    with torch.inference_mode():
        fast(x)
    with torch.no_grad():
        for _ in range(2):
            assert_ordinary(fast(x))
    assert list(map(state, (x, *model.parameters()))) == before


@pytest.fixture(
    scope="module", params=["compiled", "bundle", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def product(request, tmp_path_factory):
    """A kernel, and the device of its tensors."""
    text = "matmul 4x8:8x8"
    if request.param == "bundle":
        folder = tmp_path_factory.mktemp("tensors") / "bundle"
        tw.export([text], folder)
        return deploy.load(folder).kernel(text), "cpu"
    if request.param == "cuda":
        machine_or_skip("cuda")
        return tw.compile(text, target="cuda"), "cuda"
    return tw.compile(text), "cpu"


def test_kernels_leave_inputs_alone(product):
    kernel, device = product
    for src in (torch.ones(4, 8, device=device), torch.ones(8, 4, device=device).T):
        wei = torch.ones(8, 8, device=device, requires_grad=True)
        before = state(src), state(wei)
        bound = kernel.bind(wei=wei)
        for _ in range(2):
            for result in (kernel(src=src, wei=wei), bound(src=src)):
                assert (result == 8).all()
                assert_ordinary(result)
        assert (state(src), state(wei)) == before


def test_a_write_raises_the_version(product):
    kernel, device = product
    src, wei = torch.ones(4, 8, device=device), torch.ones(8, 8, device=device)
    for dst in (torch.zeros(4, 8, device=device), torch.zeros(8, 4, device=device).T, src):
        for _ in range(2):
            version = dst._version
            assert kernel(src=src, wei=wei, dst=dst) is dst
            assert dst._version > version
            assert dst.untyped_storage().resizable()
    assert wei._version == 0


def test_a_storage_without_memory_is_refused(product):
    kernel, device = product
    src, wei = torch.ones(4, 8, device=device), torch.ones(8, 8, device=device)
    kernel(src=src, wei=wei)
    wei.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"wei.*does not hold its elements"):
        kernel(src=src, wei=wei)


def test_types_that_numpy_lacks():
    src = torch.full((8,), -2.0, dtype=torch.bfloat16)
    result = tw.compile("eltwise --dt=bf16 --alg=abs 8")(src=src)
    torch.testing.assert_close(result, -src)
    assert_ordinary(result)
    assert src.untyped_storage().resizable()


def test_training_functions():
    a, b = (torch.ones(8, 8, requires_grad=True) for _ in range(2))
    before = state(a), state(b)
    (result := tw.pytorch.matmul(a, b)).sum().backward()
    assert (state(a), state(b)) == before
    assert all(t.untyped_storage().resizable() for t in (result, a.grad, b.grad))
