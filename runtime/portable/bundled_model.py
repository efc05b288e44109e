"""A bundle's model, called through its C interface."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.problems import sizes
from tilewright.problems.errors import InputError
from tilewright.problems.ports import Port
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.runtime.portable.memory import Array, address
from tilewright.runtime.portable.tensors import CARRIERS, numpy_type, to_numpy

Invoke = Callable[..., None]
"""Calls the bundle's function of some name, and raises if it fails."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_char_p),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


class Opened:
    """What `KIND_open` gives. It is closed when it is dropped, and before its `owner`."""

    def __init__(self, invoke: Invoke, kind: str, *arguments: object, owner: object = None) -> None:
        self.handle = handle = c_void_p()
        invoke(f"{kind}_open", *arguments, byref(handle))
        weakref.finalize(self, lambda _: invoke(f"{kind}_close", handle), owner).atexit = False


def open_model(invoke: Invoke, folder: str) -> Opened:
    return Opened(invoke, "model", os.fsencode(folder))


class BundledModel:
    """Call it with a tensor for each of `inputs`, by name. It gives a dict of NumPy `outputs`.

    A size that no input's shape gives is passed by name too. Any number of threads may call it. If
    the model has state, they take turns on this one's, and `context()` gives another.
    """

    def __init__(
        self, invoke: Invoke, model: Opened, entry: JsonObject, declared: str, options: object
    ) -> None:
        self._arguments = invoke, model, entry, declared, options
        self._invoke, self._ranges = invoke, sizes.declared(declared)
        self.inputs, self.outputs = (
            {each["name"]: self._port(each) for each in entry[side]}
            for side in ("inputs", "outputs")
        )
        self._types = {each["name"]: each["c_type"].encode() for each in entry["inputs"]}
        self._open = partial(Opened, invoke, "context", model.handle, options, owner=model)
        self._idle = [self._open()]
        self._turn = threading.Lock() if entry["state"] else threading.Semaphore(1 << 30)

    def __repr__(self) -> str:
        return f"<BundledModel ({', '.join(self.inputs)}) -> {', '.join(self.outputs)}>"

    def context(self) -> "BundledModel":
        """The same model and weights, with new state of its own."""
        return BundledModel(*self._arguments)

    def reset(self) -> None:
        """Set the state back to zeros."""
        with self._turn:
            for each in list(self._idle):
                self._invoke("context_reset", each.handle)

    def __call__(self, /, *positional: object, **given: Any) -> dict[str, Array]:
        unknown = [name for name in given if name not in (*self.inputs, *self._ranges)]
        missing = [name for name in self.inputs if name not in given]
        if positional or unknown or missing:
            fault = f"missing {', '.join(map(repr, missing))}; " * bool(missing)
            fault = f"unknown input {unknown[0]!r}; " if unknown else fault
            raise InputError(f"{fault}pass these by name: {', '.join(map(repr, self.inputs))}")
        with self._turn:
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._open()
            try:
                return self._run(context.handle, given)
            finally:
                self._idle.append(context)

    def _run(self, context: c_void_p, given: dict[str, Any]) -> dict[str, Array]:
        for name, port in self.inputs.items():
            array = _checked(name, port, given[name])
            shape, data = (c_int64 * array.ndim)(*array.shape), c_void_p(address(array))
            about = name.encode(), self._types[name], shape, array.ndim
            self._invoke("set_input", context, *about, data)
        for name, (_, low, high, _) in self._ranges.items():
            value: Any = None if name in self.inputs else given.get(name)
            if value is not None and not (
                isinstance(value, Integral) and low <= int(value) <= high
            ):
                raise InputError(f"{name} is {value!r}, outside its range, {low} to {high}")
            self._invoke(
                "set_size", context, name.encode(), c_int64(-1 if value is None else int(value))
            )
        self._invoke("context_run", context)
        results, found = {}, _Tensor()
        for name, port in self.outputs.items():
            self._invoke("get_output", context, name.encode(), byref(found))
            results[name] = np.empty(found.shape[: found.rank], numpy_type(port.type))
            ctypes.memmove(address(results[name]), found.data, found.bytes)
        return results

    def _port(self, fields: JsonObject) -> Port:
        shape = tuple(sizes.read(str(length), self._ranges) for length in fields["shape"])
        limits = fields["limits"] and tuple(fields["limits"])
        return Port(fields["argument"], shape, fields["type"], limits)


def _checked(name: str, port: Port, value: object) -> Array:
    """Row-major, and of the input's type. C checks the rest."""
    if not port.shape and isinstance(value, int | float | np.generic):
        value = np.array(value, port.type if type(value) in (bool, int, float) else None)
    array, carried = to_numpy(name, value)
    given = carried or array.dtype.name
    if given not in (port.type, CARRIERS.get(port.type)) or not array.dtype.isnative:
        raise InputError(f"{name} has type {carried or array.dtype}; expected {port.type}")
    return np.asarray(array, order="C")
