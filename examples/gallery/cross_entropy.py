"""Cross-entropy and its gradient, both while each row of logits is in the cache."""

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import lang


@lang.operator()
def cross_entropy(logits, labels):
    rows, classes = lang.shape(logits)
    peak = lang.reduce((rows,), classes, lambda i, k: logits[i, k], "max")
    total = lang.reduce((rows,), classes, lambda i, k: lang.exp(logits[i, k] - peak[i]))
    log_total = lang.compute((rows,), lambda i: lang.log(total[i]))

    def loss(i):
        return peak[i] - lang.take(logits, i, labels[i]) + log_total[i]

    def gradient(i, k):
        return lang.exp(logits[i, k] - peak[i] - log_total[i]) - lang.real(labels[i] == k)

    return {
        "loss": lang.compute((rows,), loss),
        "gradient": lang.compute((rows, classes), gradient),
    }


def in_pytorch(logits, labels):
    logs = logits.log_softmax(-1)
    is_label = torch.arange(logs.shape[1], device=logs.device) == labels[:, None]
    return F.nll_loss(logs, labels, reduction="none"), logs.exp() - is_label.to(logs.dtype)


def case(rows, classes, target, device):
    logits = torch.randn(rows, classes, device=device)
    labels = torch.randint(classes, (rows,), device=device)
    problem = cross_entropy(logits.shape, labels.shape, dtype=("f32", "s64"))
    kernel = tw.compile(problem, target=target)
    return lambda: kernel(logits=logits, labels=labels), in_pytorch, logits, labels


def check(target, device):
    ours, _, logits, labels = case(7, 1003, target, device)
    leaf = logits.clone().requires_grad_()
    loss = F.cross_entropy(leaf, labels, reduction="none")
    torch.testing.assert_close(tuple(ours()), (loss, *torch.autograd.grad(loss.sum(), leaf)))


def cases(target, device):
    for rows, classes in (256, 32000), (4096, 1000):
        yield f"{rows} rows of {classes}", *case(rows, classes, target, device)


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
