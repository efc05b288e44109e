"""GPU kernels with ranges as users call them: sizes come from the tensors of each call."""

import runpy
from pathlib import Path

import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright import deploy

pytestmark = pytest.mark.gpu

LINEAR = "matmul --size=m=0:300 --dt=bf16:bf16:f32 --wtag=ba {m}x136:136x200"


@pytest.fixture(scope="module")
def torch():
    machine_or_skip("cuda")
    return pytest.importorskip("torch")


def integers(torch, *shape):
    """Small ones, whose products are exact."""
    return torch.randint(-4, 5, shape, device="cuda").bfloat16()


@pytest.fixture(scope="module")
def linear(torch):
    wei = integers(torch, 200, 136).T
    return tw.compile(LINEAR, target="cuda").bind(wei=wei), wei.float()


def test_shapes_may_come_in_any_order(torch, linear):
    kernel, wei = linear
    for rows in (70, 0, 1, 300, 70, 0, 1, 129):
        src, dst = integers(torch, rows, 136), torch.empty(rows, 200, device="cuda")
        assert kernel(src=src).equal(src.float() @ wei)
        assert kernel(src=src, dst=dst, m=rows).equal(src.float() @ wei)
    assert kernel.route({"src": src, "dst": dst, "m": rows})


def test_sizes_that_do_not_fit_are_named(torch, linear):
    with pytest.raises(tw.InputError, match="of src makes m 301, outside its range, 0 to 300"):
        linear[0](src=integers(torch, 301, 136))
    with pytest.raises(tw.InputError, match=r"of dst is 6.*of src makes m 5"):
        linear[0](src=integers(torch, 5, 136), dst=torch.empty(6, 200, device="cuda"))


def test_a_graph_with_scratch_can_be_captured_at_a_new_size(torch):
    batch, length = tw.Size("batch", 0, 4), tw.Size("length", 1, 100)
    g = tw.Graph()
    x, w = g.input("x", (batch, length, 64)), g.constant("w", (48, 64))
    rows = g.softmax(g.linear(g.reshape(x, (-1, 64)), w), 1)
    problem = g.partition(y=g.binary("add", rows, g.reduce("max", rows, (1,))))
    weights = torch.randn(48, 64, device="cuda") / 8
    kernel = tw.compile(problem, target="cuda").bind(w=weights)

    def expected(x):
        rows = (x.reshape(-1, 64).double() @ weights.double().T).softmax(1)
        return (rows + rows.amax(1, keepdim=True)).float()

    for shape in [(1, 3), (0, 5), *[(2, 7)] * 5]:
        x = torch.randn(*shape, 64, device="cuda")
        torch.testing.assert_close(kernel(x=x), expected(x))
    x, graph = torch.zeros(4, 99, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernel(x=x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, expected(x))


def test_a_call_past_32_bits_of_index_is_right(torch):
    kernel = tw.compile("eltwise --size=n=1:4000000 --dt=bf16 --alg=relu {n}x1000", target="cuda")
    for rows in (5, 2_200_000):
        src = torch.empty(rows, 1000, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)
        assert kernel(src=src).equal(src.relu_())


def test_a_bundle_keeps_its_ranges(torch, tmp_path):
    tw.export([LINEAR], tmp_path / "bundle", targets="cuda")
    kernel = deploy.load(tmp_path / "bundle").kernel(LINEAR)
    for rows in (3, 257):
        src, wei = integers(torch, rows, 136), integers(torch, 200, 136).T
        assert kernel(src=src, wei=wei).equal(src.float() @ wei.float())


def test_the_tutorials_schedule_takes_ranges_as_it_is(torch):
    example = Path(__file__).parents[2] / "examples" / "hopper_matmul.py"
    operator = runpy.run_path(str(example))["hopper_matmul"]
    m, k = tw.Size("m", 0, 400), tw.Size("k", 1, 200)
    kernel = tw.compile(operator((m, k), (k, 72), dtype="bf16"), target="cuda")
    for rows, terms in [(0, 3), (1, 1), (129, 64), (400, 199)]:
        a, b = integers(torch, rows, terms), integers(torch, terms, 72)
        assert kernel(a=a, b=b).equal((a.double() @ b.double()).bfloat16())
