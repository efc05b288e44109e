"""What the graph and the back end do once, or not at all, where PyTorch repeats it."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def checked(function, *inputs):
    """The report on a function, whose compiled results are eager's."""
    torch._dynamo.reset()
    with torch.no_grad():
        fast = torch.compile(function, backend="tilewright", options={"db": None})
        torch.testing.assert_close(fast(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
    return tw.pytorch.explain(function, *inputs)


def test_attention_reads_shared_heads_and_masks_in_place():
    def layers(q, k, v, mask):
        k, v = (x[:, :, None].expand(2, 2, 3, 8, 16).reshape(2, 6, 8, 16) for x in (k, v))
        for each in (mask, ~mask, mask):
            q = functional.scaled_dot_product_attention(q, k, v, each)
        return q

    mask = torch.ones(2, 1, 8, 8).tril().bool()
    mask[..., -1, -1] = False
    report = checked(layers, torch.randn(2, 6, 8, 16), *torch.randn(2, 2, 2, 8, 16), mask)
    assert [p.inputs["key"].shape[1] for p in report.workload if p.driver == "sdpa"] == [2]
    assert sum(n for p, n in report.workload.items() if p.driver != "sdpa") == 2  # One a mask.
    assert not report.left


@pytest.mark.parametrize(("first", "written"), [(0, False), (1, False), (0, True)])
def test_a_mask_that_hides_nothing_is_dropped(first, written):
    def layer(x):
        mask = (seen := torch.arange(8) >= first).expand(2, 1, 8, 8)
        if written:
            seen[3:].zero_()
        return functional.scaled_dot_product_attention(x, x, x, mask)

    report, masked = checked(layer, torch.randn(2, 2, 8, 16)), bool(first or written)
    assert ["mask" in p.inputs for p in report.workload if p.driver == "sdpa"] == [masked]
    assert masked or (len(report.workload), report.left) == (1, {})


def test_a_residual_joins_a_product_across_a_permutation():
    def block(x, weight, gain):
        return x + gain * functional.linear(x.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)

    x = torch.randn(2, 3, 5, 8).permute(0, 3, 1, 2)
    report = checked(block, x, torch.randn(8, 8), torch.randn(8, 1, 1))
    assert [p.driver for p in report.workload] == ["matmul"]


def test_weights_that_cannot_be_watched_are_read_in_place():
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8)).eval()
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 2)
    model = torch.nn.Sequential(model, torch.nn.Linear(64, 512)).share_memory()
    report = checked(model, torch.randn(1, 8, 2, 64))
    assert not any(p.constants for p in report.workload)
