"""An operator in a PyTorch model: a learned activation, trained by its derived gradient.

Under Tilewright's back end it becomes the epilogue of the layer before it.
"""

from functools import partial

import torch

from tilewright import lang, pytorch


@pytorch.register
@lang.operator()
def leaky_square(x, gain):
    """The square of what is positive, and a share of what is not, for each channel."""

    def value(*i):
        return lang.where(x[i] > 0, x[i] * x[i], gain[i[-1]] * lang.tanh(x[i]))

    return lang.compute(lang.shape(x), value)


def in_pytorch(x, gain):
    return torch.where(x > 0, x * x, gain * x.tanh())


class Block(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, hidden), torch.nn.Linear(hidden, width)
        self.gain = torch.nn.Parameter(torch.rand(hidden))

    def forward(self, x, activation=leaky_square):
        return self.down(activation(self.up(x), self.gain))


def check(target, device):
    block, x = Block(25, 51).to(device), torch.randn(2, 7, 25, device=device)
    ours, theirs = (
        torch.autograd.grad(block(x, activation).sum(), [*block.parameters()])
        for activation in (leaky_square, in_pytorch)
    )
    torch.testing.assert_close(ours, theirs)


def cases(target, device):
    block, x = Block(768, 3072).to(device), torch.randn(4, 128, 768, device=device)
    block.requires_grad_(False)
    ours = torch.compile(block, backend="tilewright", fullgraph=True)
    yield "inference", partial(ours, x), partial(block, activation=in_pytorch), x


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
