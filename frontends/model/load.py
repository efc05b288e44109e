"""`tilewright.model`: from a file or an exported program to a `Model`."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tilewright.frontends.model.assembly import Assembly, Requests
from tilewright.frontends.model.decoder import Decoder
from tilewright.frontends.model.dimensions import GivenSizes
from tilewright.frontends.model.quantization import MODES
from tilewright.problems import values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model

_IMPORTERS = {".onnx": ("onnx", "onnx.importer"), ".pt2": ("torch", "model.exported")}
"""For each kind of file, the package that reads it, which names an extra, and our module."""


def model(
    source: object,
    sizes: GivenSizes | None = None,
    quantize: str | None = None,
    *,
    calibration: Requests | None = None,
    cache: int | None = None,
    last_token: bool = False,
) -> Model:
    """A whole model with its weights, from an `.onnx` or `.pt2` file or an `ExportedProgram`.

    `sizes` gives each dynamic dimension a range, as in `{"batch": (1, 8)}`, or one number.
    With `quantize`, `int8` or `int4`, float layers and large tables get weights of that type.
    `calibration` has sample requests, as dicts of inputs, which fix the scales of convolutions.
    With `cache`, a decoder's past keys and values become state that holds so many tokens, and
    `last_token` then computes its outputs for the last token of each call alone.
    """
    if quantize not in (None, *MODES):
        raise InputError(f"quantize must be {' or '.join(MODES)}, not {quantize!r}")
    if calibration is not None and (not quantize or cache is not None):
        raise InputError("calibration needs quantize, and does not apply to a decoder with a cache")
    if last_token and cache is None:
        raise InputError("last_token applies to a decoder with a cache; give that too")
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        if not source.is_file():
            raise InputError(f"{source} is {'no file' if source.exists() else 'missing'}")
        kind, where = source.suffix.lower(), str(source)
    else:
        kind, where = ".pt2" * (type(source).__name__ == "ExportedProgram"), ""
    if kind not in _IMPORTERS:
        given = where or f"a {type(source).__name__}"
        raise InputError(f"{given} is no .onnx file, .pt2 file or result of torch.export.export")
    package, importer = _IMPORTERS[kind]
    if not find_spec(package):
        raise UnsupportedError(f"reading {where} needs: pip install 'tilewright[{package}]'")
    label = Path(where).stem or "model"
    assembly = (
        Assembly(label, quantize, calibration)
        if cache is None
        else Decoder(label, quantize, cache, last_token)
    )
    with values.context(where):
        found: Model = import_module(f"tilewright.frontends.{importer}").imported(
            source, sizes or {}, assembly
        )
    return found
