"""A loaded model, called with its own input names."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.problems.errors import InputError
from tilewright.problems.ports import Cache, Port
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.portable.kernel import Kernel
from tilewright.runtime.portable.tensors import is_torch, new_torch


class CompiledModel:
    """Call it with a tensor for each of `inputs`, by name. It gives a dict of its `outputs`.

    If the model has state, threads take turns on this one's, and `context()` gives another.
    """

    def __init__(
        self,
        kernel: Kernel,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        state: Mapping[str, TensorSpec],
        cache: Cache | None,
    ) -> None:
        """The kernel has its weights bound."""
        self.kernel, self.inputs, self.outputs = kernel, inputs, outputs
        self._specs, self._cache, self._turn = state, cache, threading.Lock()
        self.reset()

    def __repr__(self) -> str:
        return f"<CompiledModel ({', '.join(self.inputs)}) -> {', '.join(self.outputs)}>"

    def context(self) -> "CompiledModel":
        """The same model and weights, with new state of its own."""
        return CompiledModel(self.kernel, self.inputs, self.outputs, self._specs, self._cache)

    def reset(self) -> None:
        """Set the state back to zeros."""
        with self._turn:
            self._state: dict[str, object] = {}
            self._past = self._batch = 0

    def __call__(self, /, *positional: object, **given: Any) -> dict[str, Any]:
        if positional or given.keys() != self.inputs.keys():
            raise self._wrong_names(given)
        arguments = {p.argument: _passed(name, p, given[name]) for name, p in self.inputs.items()}
        try:
            results = self._with_state(arguments) if self._specs else self.kernel(**arguments)
        except InputError as error:
            renamed = (f"{p.argument} is {n!r}" for n, p in self.inputs.items() if p.argument != n)
            legend = ", ".join(each for each in renamed if each.split()[0] in str(error))
            raise type(error)(f"{error} ({legend})" if legend else error) from None
        if len(self.outputs) > 1 or self._specs:
            return {n: _returned(p, getattr(results, p.argument)) for n, p in self.outputs.items()}
        return {name: _returned(port, results) for name, port in self.outputs.items()}

    def _with_state(self, arguments: dict[str, Any]) -> object:
        with self._turn:
            if not self._state:
                like = next(iter(arguments.values()), None)
                self._state = {name: _zeros(spec, like) for name, spec in self._specs.items()}
            if not (cache := self._cache):
                return self.kernel(**arguments, **self._state)
            shapes = ((p.shape, arguments[p.argument].shape) for p in self.inputs.values())
            lengths = {size: n for pair in shapes for size, n in zip(*pair, strict=False)}
            tokens, batch = (lengths.get(size, size) for size in (cache.tokens, cache.batch))
            if self._past + tokens > cache.capacity:
                raise InputError(
                    f"the cache is full: it holds {self._past} of {cache.capacity} tokens, and "
                    f"this call adds {tokens}; reset the context"
                )
            if self._past and batch != self._batch:
                raise InputError(
                    f"the cache holds a batch of {self._batch}, and this call has {batch}; "
                    "reset the context"
                )
            results = self.kernel(**arguments, **self._state, **{cache.past: self._past})
            self._past, self._batch = self._past + tokens, batch
            return results

    def _wrong_names(self, given: Mapping[str, object]) -> InputError:
        unknown = [name for name in given if name not in self.inputs]
        missing = [name for name in self.inputs if name not in given]
        fault = f"unknown input {unknown[0]!r}; " if unknown else ""
        fault = fault or (f"missing {', '.join(map(repr, missing))}; " if missing else "")
        return InputError(f"{fault}pass these by name: {', '.join(map(repr, self.inputs))}")


def _zeros(spec: TensorSpec, like: Any) -> object:
    """On the GPU, if the inputs are."""
    if is_torch(like) and like.is_cuda:
        return like.new_zeros(spec.shape, dtype=new_torch(spec.dtype.name, (), ()).dtype)
    return np.zeros(spec.shape, spec.dtype)


def _passed(name: str, port: Port, value: Any) -> object:
    """The network's argument for one of the model's inputs."""
    if not port.shape and isinstance(value, int | float | np.generic):
        value = np.array(value, port.type if type(value) in (bool, int, float) else None)
    if not isinstance(value, np.ndarray) and not is_torch(value):
        raise InputError(f"{name} is a {type(value).__name__}; pass a NumPy or PyTorch tensor")
    if (given := str(value.dtype).removeprefix("torch.")) != port.type:
        raise InputError(f"{name} has type {given}; expected {port.type}")
    if len(value.shape) != len(port.shape):
        raise InputError(f"{name} has shape {tuple(value.shape)}; expected {port.shape}")
    if port.limits and 0 not in value.shape:
        low, high = port.limits
        for end in (int(value.min()), int(value.max())):
            if not low <= end <= high:
                raise InputError(f"{name} holds {end}; it indexes a table, so use {low} to {high}")
    value = value if port.shape else value.reshape(1)
    return _viewed(value, "uint8") if port.type == "bool" else value


def _returned(port: Port, value: Any) -> object:
    value = value if port.shape else value.reshape(())
    return _viewed(value, "bool") if port.type == "bool" else value


def _viewed(value: Any, type: str) -> object:
    return value.view(new_torch(type, (), ()).dtype if is_torch(value) else type)
