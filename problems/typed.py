"""Shapes and types as Python callers give them, checked."""

import operator
from collections.abc import Sequence

import numpy as np

from tilewright.problems import values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import Size, least
from tilewright.problems.tensor import Shape

Sizes = int | Sequence[int]

_TYPES = {name: type for type in DType for name in (type.value, type.numpy.name)}


def is_boolean(dtype: object) -> bool:
    return dtype in (bool, np.bool_) or str(dtype).removeprefix("torch.") == "bool"


def type_from(dtype: object) -> DType:
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        name = np.dtype(dtype).name
    if name not in _TYPES:
        raise InputError(f"dtype {values.quote(name)} is not one of {', '.join(DType)}")
    return _TYPES[name]


def shape_from(name: str, sizes: Sequence[int], rank: int | None = None) -> Shape:
    try:
        shape = tuple(n if isinstance(n, Size) else operator.index(n) for n in sizes)
    except TypeError:
        raise InputError(f"{name} must be a shape, such as (2, 3) or array.shape") from None
    if not shape or min(map(least, shape)) < 0 or rank not in (None, len(shape)):
        raise InputError(f"{name} must have {rank or 'some'} sizes, none negative: {list(shape)}")
    return shape


def per_axis(name: str, given: object, count: int, least: int) -> Shape:
    numbers = list(given) if isinstance(given, tuple | list) else [given] * count
    if len(numbers) != count:
        raise InputError(f"{name} must be one number or {count}, not {len(numbers)}")
    with values.context(name):
        return tuple(values.integer(str(number), least) for number in numbers)
