"""Translated operators against eager PyTorch."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
aten, functional = torch.ops.aten, torch.nn.functional


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def compiled(function):
    return torch.compile(function, backend="tilewright", dynamic=False, options={"db": None})


def faults(seeds):
    """The random programs whose compiled results are wrong."""
    from support.random_programs import Program, together

    programs = [Program(seed) for seed in seeds]
    run, inputs = together(programs), [program.inputs for program in programs]
    for program, found, eager in zip(programs, compiled(run)(inputs), run(inputs), strict=True):
        assert (found.dtype, found.shape) == (eager.dtype, eager.shape), str(program)
        if (wrong := program.wrong(found, eager)).any():
            yield f"{program}: {found[wrong][:3].tolist()}, not {eager[wrong][:3].tolist()}"


def test_random_programs():
    assert not list(faults(range(12)))


def test_casts_scalars_and_promotion_are_exact():
    def run(x, w, half):
        low_part = (x @ w).bfloat16().float() - x
        joined = torch.cat([half, (2 * x) @ w * 1000])
        return low_part, (3 * x) @ w / 41, joined, torch.add((4 * x) @ w, half, alpha=1024)

    given = torch.arange(64.0).view(4, 16) * 41, torch.eye(16), torch.full((4, 16), 99.0).half()
    torch.testing.assert_close(compiled(run)(*given), run(*given), atol=0, rtol=0)
    assert tw.pytorch.explain(run, *given).share == 1


def test_a_scale_is_not_rounded_into_the_query():
    def run(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, scale=1.0)

    given = [(torch.randn(1, 2, 8, 128) * size).half() for size in (3000, 3e-5, 1)]
    torch.testing.assert_close(compiled(run)(*given), run(*given), atol=4e-3, rtol=0)


def test_what_has_no_exact_translation_stays_with_pytorch():
    def run(x):
        y = functional.max_pool2d(x, 1)
        holes = functional.max_pool2d(x, 2, 1, 1, 2)
        return y * 1e39, y / 1e-50, y / 0, y**torch.inf, functional.leaky_relu(y, 0.0), holes

    x = torch.tensor([-torch.inf, 0, 1, 2]).repeat(1, 1, 4, 1)
    torch.testing.assert_close(compiled(run)(x), run(x), equal_nan=True)


@pytest.mark.parametrize(
    ("attention", "mask"),
    [
        (lambda *x: aten._scaled_dot_product_flash_attention(*x, 0, True), "bottom_right"),
        (lambda *x: aten._scaled_dot_product_efficient_attention(*x, None, False, 0, True), "top"),
        (lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, False, 0, True), "top"),
    ],
)
def test_each_gpu_attention_keeps_its_own_causal_mask(attention, mask):
    from torch.fx.experimental.proxy_tensor import make_fx

    from tilewright.frontends.pytorch.translate import translated

    with torch._subclasses.FakeTensorMode():
        given = [torch.empty(1, 2, n, 64, device="cuda").bfloat16() for n in (4, 128, 128)]
        *inputs, node = list(make_fx(lambda q, k, v: attention(q, k, v)[0])(*given).graph.nodes)[:4]
    g = tw.Graph()
    values = {n: g.input(f"x{i}", given[i].shape, "bf16") for i, n in enumerate(inputs)}
    [kernel] = g.partition(y=translated(g, node, values.get)).kernels
    assert f"--mask=causal_{mask}" in kernel.text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
def test_flash_attention_with_fewer_queries_than_keys():
    def run(q, k, v):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.2)[0]

    given = [torch.randn(1, 2, n, 64, device="cuda").bfloat16() for n in (4, 128, 128)]
    torch.testing.assert_close(compiled(run)(*given), run(*given), atol=0.03, rtol=0)
