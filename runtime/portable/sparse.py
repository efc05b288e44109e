"""A sparse operand, from a SciPy matrix or from its arrays, checked before a kernel reads it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.problems.errors import InputError
from tilewright.runtime.portable.argument import Argument

_PARTS = ("data", "indices", "indptr", "row", "col")


def unpacked(arguments: Mapping[str, Argument], given: Mapping[str, object]) -> dict[str, object]:
    """The tensors of a call, with the operand as its arrays and their count."""
    data = next(argument for argument in arguments.values() if argument.matrix)
    name, given = data.name.removesuffix("_data"), dict(given)
    names = {part: f"{name}_{part}" for part in _PARTS if f"{name}_{part}" in arguments}
    if name in given:
        given |= _from_scipy(name, given.pop(name), data.matrix, names)
    if not (found := [each for each in names.values() if each in given]):
        return given
    if len(found) < len(names):
        raise InputError(f"pass {name} as a SciPy matrix, or as all of {', '.join(names.values())}")
    parts = {part: arguments[each].memory(given[each])[0] for part, each in names.items()}
    _check(name, parts, *data.matrix)
    count = np.array([len(parts["data"])], np.int32)
    return given | {names[part]: array for part, array in parts.items()} | {f"{name}_count": count}


def _from_scipy(
    name: str, matrix: Any, shape: tuple[int, ...], names: Mapping[str, str]
) -> dict[str, Any]:
    if not hasattr(matrix, "tocsr"):
        raise InputError(f"{name} is a {type(matrix).__name__}; pass a SciPy sparse matrix")
    if matrix.shape != shape:
        raise InputError(f"{name} has shape {matrix.shape}; expected {shape}")
    try:  # SciPy's own conversions trust the indices.
        if matrix.format == "coo":
            matrix = type(matrix)((matrix.data, (matrix.row, matrix.col)), shape)
        elif matrix.format != "csr" and hasattr(matrix, "check_format"):
            matrix.check_format()
    except ValueError as error:
        raise InputError(f"{name} is malformed: {error}") from None
    rows = matrix.tocsr()
    parts = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    if "row" in names or rows.indices.dtype != np.int32:
        _check(name, parts, *shape)
    if "row" in names:
        parts |= {"col": rows.indices, "row": np.repeat(np.arange(shape[0]), np.diff(rows.indptr))}
    return {
        each: parts[part] if part == "data" else parts[part].astype(np.int32, copy=False)
        for part, each in names.items()
    }


def _check(name: str, parts: Mapping[str, Any], rows: int, columns: int) -> None:
    count = len(parts["data"])
    for part, size in (("indices", columns), ("col", columns), ("row", rows)):
        if (indices := parts.get(part)) is None:
            continue
        if len(indices) != count:
            raise InputError(f"{name}_{part} has {len(indices)} entries, but {name}_data {count}")
        if count and not 0 <= indices.min() <= indices.max() < size:
            at = np.argmax((indices < 0) | (indices >= size))
            raise InputError(f"{name}_{part}[{at}] is {indices[at]}; expected 0 to {size - 1}")
    if "row" in parts:
        if (parts["row"][1:] < parts["row"][:-1]).any():
            raise InputError(f"{name}_row must be sorted")
        lengths = np.bincount(parts["row"])
    else:
        ends, lengths = parts["indptr"], np.diff(parts["indptr"].astype(np.int64))
        if ends[0] != 0 or ends[-1] != count or lengths.min() < 0:
            raise InputError(f"{name}_indptr must rise from 0 to the number of entries, {count}")
    if lengths.max(initial=0) > columns:
        raise InputError(f"a row of {name} has more entries than columns; sum its duplicates")
