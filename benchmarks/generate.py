"""Time `generate()` with the default cache, on prompts of random lengths, beside eager PyTorch.

    python benchmarks/generate.py [--prompts 8] [--tokens 32] [--type f32] [MODEL...]

It needs `torch` and `transformers`, and downloads models. docs/benchmarks.md describes the method.
"""

import random
import time
from collections.abc import Sequence
from typing import Any

import click
import torch
import transformers
from stalls import counted, told

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TEXT = (
    "The old harbour lay quiet under a low sky, and the ferries waited for the tide to turn. "
    "A clerk counted crates of oranges, rope and lamp oil, and wrote each number in a green book. "
    "Nobody had told him why the northern road was closed, or when the mail would come again. "
)


def compare(name: str, prompts: int, tokens: int, type: str) -> None:
    random.seed(0)
    torch._dynamo.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=TYPES[type]).eval()
    words = transformers.AutoTokenizer.from_pretrained(name)(
        TEXT * 4, return_tensors="pt"
    ).input_ids
    sides = {"eager": model.forward}
    sides["ours"] = torch.compile(model.forward, backend="tilewright", dynamic=True)

    def generate(side: str, length: int, count: int) -> Any:
        model.forward, ids = sides[side], words[:, :length]
        how = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **how)

    click.echo(f"{name}: {sum(p.nbytes for p in model.parameters()) >> 20} MiB of weights")
    for side in sides:
        start = time.perf_counter()
        with counted() as counts:
            generate(side, 20, 4)
        click.echo(f"  warm-up of {side}: {time.perf_counter() - start:.1f} s, {told(counts)}")

    seconds, same = dict.fromkeys(sides, 0.0), 0
    with counted() as counts:
        for _ in range(prompts):
            length, results = random.randint(2, words.shape[1]), []
            for side in random.sample(list(sides), len(sides)):
                start = time.perf_counter()
                results.append(generate(side, length, tokens))
                seconds[side] += time.perf_counter() - start
            same += torch.equal(*results)
    click.echo(f"  {prompts} prompts: {told(counts)}; {same} give eager's {tokens} tokens")
    eager, ours = (1e3 * each / prompts / tokens for each in seconds.values())
    click.echo(f"  {eager / ours:.2f}x eager ({ours:.1f} ms a token against {eager:.1f} ms)")


@click.command()
@click.option("--prompts", default=8)
@click.option("--tokens", default=32, help="How many to generate from each prompt.")
@click.option("--type", type=click.Choice(list(TYPES)), default="f32")
@click.argument("names", nargs=-1)
def main(names: Sequence[str], **how: Any) -> None:
    """Times include the prompt, and all that `generate()` does in Python."""
    for name in names or MODELS:
        compare(name, **how)


if __name__ == "__main__":
    main()
