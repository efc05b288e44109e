"""What it costs the back end to follow the weights of a model from `from_pretrained`.

    python benchmarks/checkpoints.py [MODEL...]

It needs `torch` and `transformers`, and downloads the models. The sides are the default, which
checks the mapped file's pages in each call; `freeze`, which checks nothing; and weights in shared
memory, of which no packed copy is kept.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import click
import torch
import transformers
from models import medians

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "microsoft/resnet-50")


@click.command()
@click.option("--tokens", default=32, help="The length of a text model's input.")
@click.argument("names", nargs=-1)
@torch.no_grad()
def main(names: Sequence[str], tokens: int) -> None:
    """Each row has times, and speeds as a share of that with `freeze`."""
    for name in names or MODELS:
        torch._dynamo.reset()
        model = transformers.AutoModel.from_pretrained(name).eval()
        model.config.use_cache = False
        image = model.main_input_name == "pixel_values"
        x = torch.randn(1, 3, 224, 224) if image else torch.randint(1000, (1, tokens))
        compiled = partial(torch.compile, backend="tilewright")
        sides = {
            "freeze": compiled(model, options={"db": None, "freeze": True}),
            "default": compiled(model, options={"db": None}),
            "shared": compiled(deepcopy(model).share_memory(), options={"db": None}),
            "eager": model,
        }
        for run in sides.values():
            torch.testing.assert_close(run(x)[0], model(x)[0], atol=1e-2, rtol=1e-3)
        seconds = medians({side: partial(run, x) for side, run in sides.items()})
        cells = (f"{s} {t * 1e3:.2f} ms ({seconds['freeze'] / t:.0%})" for s, t in seconds.items())
        click.echo(f"{name:40}{'  '.join(cells)}")


if __name__ == "__main__":
    main()
