"""Tune a linear layer, check it, export it, and call it from the bundle.

python examples/layer.py FOLDER [TRIALS]
"""

import sys
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright import deploy

LAYER = "matmul --bia-dt=f32 --attr-post-ops=relu 100x256:256x300"


def main(folder: Path, trials: int = 16) -> None:
    rng = np.random.default_rng(0)
    src = rng.standard_normal((100, 256), np.float32)
    wei = rng.standard_normal((256, 300), np.float32)
    bia = rng.standard_normal(300, np.float32)
    expected = np.maximum(src.astype(np.float64) @ wei + bia, 0)

    # Every candidate is checked and timed, and the database keeps them all.
    folder.mkdir(parents=True, exist_ok=True)
    tw.tune([LAYER], db=folder / "tuning.db", trials=trials)
    match = deploy.query(folder / "tuning.db", LAYER)
    print(f"{match.kind}: {match.config}")

    # Binding packs the weights once. A call with `dst` then allocates nothing.
    layer = tw.compile(LAYER, db=folder / "tuning.db").bind(wei=wei, bia=bia)
    dst = np.empty((100, 300), np.float32)
    layer(src=src, dst=dst)
    np.testing.assert_allclose(dst, expected, atol=1e-3)

    # The same machine code, in a library that needs no TVM. examples/c and examples/cpp call it.
    tw.export([LAYER], folder / "bundle", db=folder / "tuning.db")
    kernel = deploy.load(folder / "bundle").kernel(LAYER)
    np.testing.assert_array_equal(kernel(src=src, wei=wei, bia=bia), dst)
    print(f"exported {folder / 'bundle'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
