"""PyTorch's `flex_attention` under the back end, against its own functions over all positions."""

from importlib import import_module

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

pytestmark = pytest.mark.usefixtures("own_drivers")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    """Gives the calls of PyTorch's own operation, whose results would be right too."""
    module = import_module("torch._higher_order_ops.flex_attention")
    calls, unfused = [], module.math_attention

    def counted(*given):
        calls.append(1)
        return unfused(*given)

    monkeypatch.setattr(module, "math_attention", counted)
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield calls


def operands(device, queries=150, keys=290, batch=2):
    """As a model has them: the heads of one token lie together."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    shapes = (batch, queries, 4, 32), (batch, keys, 2, 32), (batch, keys, 2, 32)
    return [torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for shape in shapes]


def assert_attends(got, q, k, v, score=None, mask=None):
    k, v = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    logits = q.double() @ k.mT / 32**0.5
    at = torch.meshgrid(*(torch.arange(n, device=q.device) for n in logits.shape), indexing="ij")
    logits = score(logits, *at) if score else logits
    logits = logits.masked_fill(~mask(*at), -torch.inf) if mask else logits
    wanted = logits.softmax(-1).nan_to_num() @ v
    torch.testing.assert_close(got.double(), wanted, rtol=0, atol=4e-3 if q.is_cuda else 2e-5)


def attention(score=None, **options):
    return lambda q, k, v, blocks=None: flex.flex_attention(
        q, k, v, score, blocks, enable_gqa=True, **options
    )


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_modifiers_read_what_they_capture(device, inference):
    ids = torch.randint(3, (2, 290), device=device).sort().values
    bias, offset = torch.randn(4, 300, device=device), torch.tensor(100, device=device)

    def score(s, b, h, i, j):  # A negative index counts from the end.
        alibi = torch.exp2(-(h + 1) * 2.0) * (i - j).abs()
        return torch.where(j % 2 == 0, 5 * torch.tanh(s / 5), s) + bias[h, i - j] - alibi

    mask = flex.and_masks(
        lambda b, h, i, j: ids[b, i + offset] == ids[b, j], lambda b, h, i, j: j <= i + offset
    )
    q, k, v = operands(device)
    model = compiled(attention(score))
    for moved in (100, 30):
        offset.fill_(moved)
        blocks = flex.create_block_mask(mask, 2, None, 150, 290, device)
        assert_attends(got := model(q, k, v, blocks), q, k, v, score, mask)
    assert got.stride() == q.stride() and not inference


@pytest.mark.gpu
@NO_GPU
def test_the_lists_of_a_block_mask_count(inference):
    """Rows 128 on see keys 256 on whole, those below 128 by the mask, and none between."""
    lists = [[0, 1], [[0, 0, 0], [0, 0, 0]], [0, 1], [[0, 0, 0], [2, 0, 0]]]
    lists = [torch.tensor(each, dtype=torch.int32, device="cuda")[None, None] for each in lists]
    odd = lambda b, h, i, j: j % 2 == 1  # noqa: E731
    blocks = flex.BlockMask.from_kv_blocks(*lists, mask_mod=odd, seq_lengths=(150, 290))
    q, k, v = operands("cuda")

    def mask(b, h, i, j):
        return (i >= 128) & ((j >= 256) | ((j < 128) & odd(b, h, i, j)))

    assert_attends(compiled(attention())(q, k, v, blocks), q, k, v, mask=mask)
    assert not inference


@pytest.mark.gpu  # The parts of a range take long to build on two cores.
@NO_GPU
def test_lengths_may_be_symbols():
    def model(q, k, v):
        length = k.shape[2]
        return attention(lambda s, b, h, i, j: s + j / length)(q, k, v)

    run = compiled(model, dynamic=True)
    for queries, keys in ((20, 33), (150, 290)):
        q, k, v = operands("cuda", queries, keys, 1)
        assert_attends(run(q, k, v), q, k, v, lambda s, b, h, i, j, n=keys: s + j / n)
    report = tw.pytorch.explain(model, q, k, v, dynamic=True)
    assert report.sizes and not report.fixed and report.share == 1


FUNCTIONS = [
    lambda i, j, t: torch.exp2(-(i + 1) * 2.0) * (i - j).abs() + t[i - j] + t[0],
    lambda i, j, t: i.new_zeros((), dtype=torch.bool) | ~(i > j) ^ (j == 2),
    lambda i, j, t: (i - j) // 3 + (i - j) % 3 + i / (j + 1) + torch.sub(i, j, alpha=2),
    lambda i, j, t: (i - j).clamp(-2, 3) + t[j].clamp(min=0) + torch.minimum(i, j) + t[i].ceil(),
    lambda i, j, t: 2 ** t[i] + t[j] ** 2 + (1 - t[i]).sigmoid() + torch.log2(j + 1.0).relu(),
    lambda i, j, t: t[i].masked_fill(i > j, -3.0) + (i > 0.5) * t[j] + (t[j] * 3).long(),
    lambda i, j, t: (i ^ j) + (i >> 1) + torch.logical_and(i, j) + torch.tensor(2.5),
]


def test_operations_keep_their_meaning():
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.fx.experimental.proxy_tensor import make_fx

    from tilewright import lang
    from tilewright.frontends.pytorch.modifiers import Modifier

    t, positions = torch.randn(7), [torch.zeros((), dtype=torch.int32) for _ in "ij"]
    with TransformGetItemToIndex():
        traces = (make_fx(f, None, "fake", True)(*positions, t) for f in FUNCTIONS)
        modifiers = list(map(Modifier.of, traces))

    @lang.operator()
    def each(t):
        def at_all(modifier):
            return lang.compute((7, 7), lambda i, j: lang.real(modifier([i, j, t], {})))

        return {f"y{n}": at_all(modifier) for n, modifier in enumerate(modifiers)}

    at = torch.meshgrid(torch.arange(7), torch.arange(7), indexing="ij")
    for got, function in zip(tw.compile(each((7,)))(t=t), FUNCTIONS, strict=True):
        torch.testing.assert_close(got, function(*at, t).float())


def test_what_has_no_expression_stays_with_pytorch(inference):
    scale = torch.tensor(2.0)

    def score(s, b, h, i, j):
        return torch.sin(s) * scale

    q, k, v = operands("cpu", 9, 11)
    assert_attends(compiled(attention(score))(q, k, v), q, k, v, score)
    report = tw.pytorch.explain(attention(score), q, k, v)
    assert [why for name, why in report.left if name == "flex_attention"] == [
        "its score_mod or mask_mod has aten.sin.default, which is not supported"
    ]
    assert report.share == 0 < report.left_operations and inference


@pytest.mark.gpu
@NO_GPU
def test_training_stays_with_pytorch():
    q, k, v = (x.float().requires_grad_() for x in operands("cuda", 9, 11))
    with torch.enable_grad():
        gradients = [
            torch.autograd.grad(f(q, k, v).sum(), q) for f in (compiled(attention()), attention())
        ]
    torch.testing.assert_close(*gradients)
