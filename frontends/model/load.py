"""`tilewright.model`: from a file or an exported program to a `Model`."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tilewright.frontends.model.dimensions import GivenSizes
from tilewright.frontends.model.quantization import MODES
from tilewright.problems import values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model

_IMPORTERS = {".onnx": ("onnx", "onnx.importer"), ".pt2": ("torch", "model.exported")}
"""For each kind of file, the package that reads it, which names an extra, and our module."""


def model(source: object, sizes: GivenSizes | None = None, quantize: str | None = None) -> Model:
    """A whole model with its weights, from an `.onnx` or `.pt2` file or an `ExportedProgram`.

    `sizes` gives each dynamic dimension a range, as in `{"batch": (1, 8)}`, or one number.
    With `quantize`, `int8` or `int4`, float layers and large tables get weights of that type.
    """
    if quantize not in (None, *MODES):
        raise InputError(f"quantize must be {' or '.join(MODES)}, not {quantize!r}")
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
    with values.context(where):
        found: Model = import_module(f"tilewright.frontends.{importer}").imported(
            source, sizes or {}, quantize
        )
    return found
