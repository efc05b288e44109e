"""Reading a `.pt2` file. Its weights are mapped, and nothing in it is unpickled."""

import json
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._export.serde import schema, serialize
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

from tilewright.problems.errors import InputError, UnsupportedError

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a file within a zip archive. It ends with the lengths of two fields before the data."""


def read(path: Path) -> torch.export.ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Archive(archive, np.memmap(path, np.uint8, "c")).program()
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError):
        raise InputError("it is cut short, damaged or not from torch.export.save") from None
    except (RuntimeError, AssertionError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[-1:]
        raise UnsupportedError(f"PyTorch {torch.__version__} cannot read it: {cause}") from None


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, whole: np.ndarray[Any, Any]) -> None:
        self._archive, self._whole = archive, whole
        self._files = {each.filename.partition("/")[2]: each for each in archive.infolist()}

    def program(self) -> torch.export.ExportedProgram:
        program = self._json("models/model.json", schema.ExportedProgram)
        for call in program.graph_module.module_call_graph:
            for side in ("in_spec", "out_spec") if call.signature else ():
                version, tree = json.loads(getattr(call.signature, side))
                setattr(call.signature, side, json.dumps([version, _plain(tree)]))
        weights, constants = map(self._tensors, ("weights", "constants"))
        return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants)

    def _json(self, name: str, kind: type) -> Any:
        return serialize._bytes_to_dataclass(kind, self._archive.read(self._files[name]))

    def _tensors(self, kind: str) -> dict[str, torch.Tensor]:
        found = {}
        listed = self._json(f"data/{kind}/model_{kind}_config.json", schema.PayloadConfig)
        for name, entry in listed.config.items():
            if entry.use_pickle:
                raise UnsupportedError(f"{name} is a pickled object, and no plain tensor")
            meta, data = entry.tensor_meta, self._bytes(f"data/{kind}/{entry.path_name}")
            dtype = serialize.deserialize_scalar_type(meta.dtype)
            flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
            shape, strides = ([n.as_int for n in each] for each in (meta.sizes, meta.strides))
            tensor = flat.as_strided(shape, strides, meta.storage_offset.as_int)
            found[name] = torch.nn.Parameter(tensor, False) if entry.is_param else tensor
        return found

    def _bytes(self, name: str) -> np.ndarray[Any, Any]:
        file = self._files[name]
        if file.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(bytearray(self._archive.read(file)), np.uint8)
        lengths = _LOCAL_HEADER.unpack_from(self._whole.data, file.header_offset)
        start = file.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return self._whole[start : start + file.file_size]


def _plain(tree: dict[str, Any]) -> dict[str, Any]:
    """A nest of arguments with a dict or a tuple in place of each class that is not loaded."""
    children = list(map(_plain, tree["children_spec"]))
    if tree["type"] is None or tree["type"] in SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return tree | {"children_spec": children}
    keys = json.loads(tree["context"]) if isinstance(tree["context"], str) else None
    is_named = isinstance(keys, list) and [type(key) for key in keys] == [str] * len(children)
    kind, context = ("builtins.dict", keys) if is_named else ("builtins.tuple", None)
    return {"type": kind, "context": json.dumps(context), "children_spec": children}
