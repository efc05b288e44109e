"""Attention that PyTorch would spell out is still one kernel under the back end."""

import pytest

import tilewright as tw
from support import machine_or_skip

torch = pytest.importorskip("torch")


def attend(query, key, value, mask=None, **options):
    """The view needs the strides that PyTorch's own result has."""
    function = torch.nn.functional.scaled_dot_product_attention
    return function(query, key, value=value, attn_mask=mask, **options).view(-1)


def compiled(**options):
    return torch.compile(attend, backend="tilewright", options={"db": None}, **options)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


CASES = {
    "one head": [(9, 16), (11, 16), (11, 16)],
    "no batch": [(4, 9, 16), (4, 11, 16), (4, 11, 16), (4, 1, 11)],
    "windows": [(2, 3, 2, 9, 16), (2, 1, 2, 11, 16), (2, 1, 2, 11, 16), (3, 1, 9, 11)],
    "one query for all": [(9, 16), (2, 4, 11, 16), (2, 4, 11, 16)],
    "keys for all samples": [(2, 4, 9, 16), (4, 11, 16), (4, 11, 8), (4, 9, 11)],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_any_rank_and_broadcast_is_one_attention(case, device):
    machine_or_skip("cuda" if device == "cuda" else "host")
    given = [torch.randn(shape, device=device) for shape in CASES[case]]
    torch.testing.assert_close(compiled()(*given), attend(*given), atol=2e-6, rtol=1e-5)
    report = tw.pytorch.explain(attend, *given)
    assert report.share == 1
    assert {"sdpa", "matmul"} & {problem.driver for problem in report.workload} == {"sdpa"}


@torch.inference_mode()
def test_its_type_its_causal_mask_and_its_shared_heads_are_kept():
    given = [torch.randn(n, 20, 16, dtype=torch.bfloat16) for n in (6, 2, 2)]
    options = {"is_causal": True, "enable_gqa": True, "scale": 0.3}
    found, wanted = (each(*given, **options) for each in (compiled(), attend))
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-2)
    (problem,) = tw.pytorch.explain(attend, *given, **options).workload
    assert (problem.mask, str(problem.src.type)) == ("causal_top_left", "bf16")
    assert problem.keys.shape[1] == 2


@torch.no_grad()
def test_lengths_may_change_and_a_row_that_sees_nothing_is_zero():
    fast = compiled(dynamic=True)
    for length in (5, 23):
        given = [*torch.randn(3, 2, length, 16), torch.rand(length, length) > 0.3]
        given[3][1] = False
        torch.testing.assert_close(fast(*given), attend(*given))


def test_gradients_casts_and_other_types_stay_with_pytorch():
    x = torch.randn(2, 9, 16, requires_grad=True)
    found, wanted = (
        torch.autograd.grad(f(x, x, x).square().sum(), x) for f in (compiled(), attend)
    )
    torch.testing.assert_close(found, wanted)
    with torch.no_grad():
        torch.testing.assert_close(compiled()(*[x.double()] * 3), attend(*[x.double()] * 3))
        with torch.autocast("cpu"):
            torch.testing.assert_close(compiled()(x, x, x), attend(x, x, x))
