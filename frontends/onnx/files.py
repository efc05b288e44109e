"""Reading an ONNX file, and its tensors, which may lie in files beside it."""

import os
from functools import cache, cached_property
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper

from tilewright.frontends.model.assembly import Array
from tilewright.problems import values
from tilewright.problems.errors import InputError, UnsupportedError

FIRST_OPSET = 11
_DAMAGED = "it is cut short, damaged or no ONNX model"


def dtype_of(code: int) -> np.dtype[np.generic]:
    if code not in helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"the element type {code} is unknown")
    dtype: np.dtype[np.generic] = helper.tensor_dtype_to_np_dtype(code)
    return dtype


class OnnxFile:
    def __init__(self, path: Path) -> None:
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            raise InputError(_DAMAGED) from None
        except OSError as error:
            raise InputError(f"it cannot be read: {error.strerror}") from None
        self._folder, self._mapped = path.parent, cache(_mapped)
        self.model = inliner.inline_local_functions(model) if model.functions else model
        if not model.graph.output or "" not in self.opsets:
            raise InputError(_DAMAGED)
        if self.opsets[""] < FIRST_OPSET:
            raise UnsupportedError(
                f"it has opset {self.opsets['']}; export it with opset {FIRST_OPSET} or later"
            )

    @cached_property
    def opsets(self) -> dict[str, int]:
        return {
            each.domain.removesuffix("ai.onnx"): each.version for each in self.model.opset_import
        }

    def array(self, tensor: onnx.TensorProto) -> Array:
        """External data is mapped, and not read."""
        with values.context(f"the tensor {tensor.name!r}"):
            dtype = dtype_of(tensor.data_type)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            try:
                return np.asarray(numpy_helper.to_array(tensor))
            except ValueError:
                raise InputError(f"its data do not fit its shape, {list(tensor.dims)}") from None

    def _external(self, tensor: onnx.TensorProto, dtype: np.dtype[np.generic]) -> Array:
        where = {entry.key: entry.value for entry in tensor.external_data}
        location = os.path.normpath(where.get("location", ""))
        if os.path.isabs(location) or location.split(os.sep)[0] == os.pardir:
            raise InputError(f"its data must lie in the model's folder, unlike {location!r}")
        if not (path := self._folder / location).is_file():
            raise InputError(f"its data file {path} is missing; keep that beside the model")
        start, shape = values.integer(where.get("offset", "0")), tuple(tensor.dims)
        size = prod(shape) * dtype.itemsize
        if (length := values.integer(where.get("length", str(size)))) != size:
            raise UnsupportedError(f"it has {length} bytes for {list(shape)} of {dtype}")
        if start + size > (held := path.stat().st_size):
            raise InputError(f"{path} is cut short: it has {held} bytes of {start + size} or more")
        return (
            np.ndarray(shape, dtype, self._mapped(path), start) if size else np.empty(shape, dtype)
        )


def _mapped(path: Path) -> Array:
    return np.memmap(path, np.uint8, "r")
