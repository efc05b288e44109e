"""Draw layers at random from the model files among oneDNN's benchdnn inputs, as a workload.

    python benchmarks/draw.py oneDNN/tests/benchdnn/inputs --seed 7 > layers.txt
    benchmarks/run --no-pytorch layers.txt

Each layer gets one of f32, bf16 and int8, and a batch that is small enough to time.
"""

import random
import re
from collections.abc import Iterator
from pathlib import Path

import click

from tilewright.problems import parse
from tilewright.problems.errors import InputError

DRIVERS = "conv", "deconv", "ip", "matmul"
TYPES = "f32", "bf16", "u8:s8:u8"
BATCHES = 1, 1, 2, 8
USUAL_OPERATIONS, MOST_OPERATIONS, MOST_BYTES = 2e9, 2e10, 1 << 28
_MODELS = re.compile(
    "a3c|alexnet|bert|cosmictagger|deepbench|densnet|dien|dlrm|efficientdet|ffn|gmnt|gnmt|googlenet"
    "|i3d|llama|mobilenet|movinet|ncf|pointnet|rcnn|resnet|resnext|rfcn|rnn_t|segnet|ssd|diffusion"
    "|transformer|unet|vgg|vit|wavenet|wd|x3d|xception|yolo"
)
_LAYER = re.compile(r'^([\w:]+?)_?n"(.*)"', re.MULTILINE)


def layers(folder: Path) -> Iterator[tuple[str, str]]:
    """The driver and descriptor of each layer whose file or own name is that of a model."""
    for driver in DRIVERS:
        for file in sorted((folder / driver).glob("shapes_*")):
            for descriptor, name in _LAYER.findall(file.read_text()):
                if _MODELS.search(f"{file.name} {name}"):
                    yield driver, descriptor


def sized(driver: str, descriptor: str, types: str, batch: int) -> str | None:
    """The problem's text, or None if it is too large. Products keep the rows that they name."""
    own = driver == "matmul" or (driver == "ip" and "mb" in descriptor)
    options = "" if driver == "matmul" else "--dir=FWD_I"
    for mb in [""] if own else [f"--mb={batch}", "--mb=1"]:
        problem = parse(f"{driver} {options} --dt={types} {mb} {descriptor}")
        if problem.operations <= USUAL_OPERATIONS:
            break
    size = sum(spec.nbytes for spec in (*problem.inputs.values(), *problem.outputs.values()))
    return problem.text if problem.operations <= MOST_OPERATIONS and size <= MOST_BYTES else None


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--count", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(folder: Path, count: int, seed: int) -> None:
    rng, drawn = random.Random(seed), {}
    pool = [(*layer, types) for layer in dict.fromkeys(layers(folder)) for types in TYPES]
    for layer in rng.sample(pool, len(pool)):
        try:
            text = sized(*layer, rng.choice(BATCHES))
        except InputError as reason:
            click.echo(f"skipped {' '.join(layer)}: {reason}", err=True)
            continue
        if text:
            drawn[text] = None
        if len(drawn) == count:
            click.echo("\n".join(drawn))
            return
    raise click.ClickException(f"{folder} has only {len(drawn)} layers of models; lower --count")


if __name__ == "__main__":
    main()
