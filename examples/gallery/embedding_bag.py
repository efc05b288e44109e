"""An embedding bag: the weighted sum of a few rows of a large table, for each bag of ids."""

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import lang


@lang.operator()
def embedding_bag(table, ids, weights):
    (_, width), (bags, length) = lang.shape(table), lang.shape(ids)
    return lang.reduce(
        (bags, width), length, lambda b, j, k: weights[b, k] * lang.take(table, ids[b, k], j)
    )


def in_pytorch(table, ids, weights):
    return F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)


def case(rows, width, bags, length, target, device):
    table = torch.randn(rows, width, device=device)
    ids = torch.randint(rows, (bags, length), device=device)
    weights = torch.rand(bags, length, device=device)
    problem = embedding_bag(table.shape, ids.shape, ids.shape, dtype=("f32", "s64", "f32"))
    kernel = tw.compile(problem, target=target)
    return lambda: kernel(table=table, ids=ids, weights=weights), in_pytorch, table, ids, weights


def check(target, device):
    ours, theirs, *tensors = case(1009, 77, 13, 5, target, device)
    torch.testing.assert_close(ours(), theirs(*tensors))


def cases(target, device):
    for rows, width, bags, length in (200_000, 128, 2048, 40), (400_000, 64, 4096, 20):
        label = f"{bags} bags of {length} from {rows} x {width}"
        yield label, *case(rows, width, bags, length, target, device)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
