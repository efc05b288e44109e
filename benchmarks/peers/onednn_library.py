"""oneDNN's C API through ctypes. The compiler reads its constants from its headers."""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from peers.side import NotOfferedError
from tilewright.problems import tags
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.portable.memory import Array, address

Handle = c_void_p
Step = tuple[Handle, dict[int, Handle]]
"""A primitive, and the memory of each of its arguments."""

_TIMER = Path(__file__).with_name("onednn_timer.c")
_HEADERS = ("dnnl_types.h", "dnnl_common_types.h")
_UNIMPLEMENTED = 3


def dims(sizes: Iterable[int]) -> Any:
    return (c_int64 * 12)(*sizes)


class Library:
    """The oneDNN that is installed under `root`, on the CPU. Its objects are never freed."""

    def __init__(self, root: Path) -> None:
        headers = root / "include" / "oneapi" / "dnnl"
        if not headers.is_dir():
            raise FileNotFoundError(f"there is no oneDNN under {root}")
        text = "".join((headers / name).read_text() for name in _HEADERS)
        text = re.sub(r"(?s)#if\w* DNNL_EXPERIMENTAL.*?#endif", "", text)
        names = re.findall(r"^ {4}(dnnl_\w+)(?:,|\s+=)", text, re.MULTILINE)
        names += re.findall(r"^#define (DNNL_ARG_\w+) ", text, re.MULTILINE)
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "timer.c"), Path(folder, "timer.so")
            constants = (f"const int value_of_{name} = {name};\n" for name in set(names))
            source.write_text(_TIMER.read_text() + "".join(constants))
            paths = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
            command = ["cc", "-O2", "-shared", "-fPIC", *paths, source, "-ldnnl", "-o", library]
            subprocess.run(command, check=True)
            self._c = ctypes.CDLL(str(library))
        self._c.dnnl_version.restype = ctypes.POINTER(c_int)
        self._c.dnnl_primitive_desc_query_md.restype = Handle
        self._c.dnnl_memory_desc_get_size.restype = c_size_t
        self._c.time_steps.restype = c_double
        self._c.time_steps.argtypes = [Handle, Handle, *[c_int64] * 4]
        self.version = ".".join(map(str, self._c.dnnl_version()[:3]))
        self.engine = self.create("engine_create", self["cpu"], c_size_t(0))
        self._stream = self.create("stream_create", self.engine, self["stream_in_order"])

    def __getitem__(self, name: str) -> int:
        """A constant: `f32` for dnnl_f32, or `ARG_SRC` for DNNL_ARG_SRC."""
        prefix = "DNNL" if name.isupper() else "dnnl"
        return c_int.in_dll(self._c, f"value_of_{prefix}_{name}").value

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._c, f"dnnl_{function}")(*arguments):
            reason = "unimplemented" if status == _UNIMPLEMENTED else f"status {status}"
            raise NotOfferedError(f"dnnl_{function}: {reason}")

    def create(self, function: str, *arguments: Any) -> Handle:
        self.call(function, byref(handle := Handle()), *arguments)
        return handle

    def describe(self, spec: TensorSpec, any_layout: bool = False) -> Handle:
        common = len(spec.shape), dims(spec.shape), self[spec.type]
        if any_layout:
            return self.create("memory_desc_create_with_tag", *common, self["format_tag_any"])
        if tag := tags.tag_of(spec):
            return self.create("memory_desc_create_with_string_tag", *common, tag.encode())
        return self.create("memory_desc_create_with_strides", *common, dims(spec.layout.strides))

    def chosen(self, plan: Handle, argument: int) -> Handle:
        """The memory descriptor that a primitive descriptor wants for an argument."""
        query = self["query_exec_arg_md"]
        return Handle(self._c.dnnl_primitive_desc_query_md(plan, query, argument))

    def size(self, descriptor: Handle) -> int:
        return int(self._c.dnnl_memory_desc_get_size(descriptor))

    def memory(self, descriptor: Handle, data: Array) -> Handle:
        return self.create("memory_create", descriptor, self.engine, Handle(address(data)))

    def implementation(self, plan: Handle) -> str:
        name = c_char_p()
        self.call("primitive_desc_query", plan, self["query_impl_info_str"], 0, byref(name))
        return (name.value or b"").decode()

    def reorder(self, source: Handle, destination: Handle) -> Handle:
        arguments = source, self.engine, destination, self.engine, None
        plan = self.create("reorder_primitive_desc_create", *arguments)
        return self.create("primitive_create", plan)

    def timer(self, sets: Sequence[Sequence[Step]], memory: object = None) -> "Timer":
        """Times calls that each run the steps of one set. It keeps `memory` alive."""
        return Timer(self._c.time_steps, self._stream, sets, memory)


class Timer:
    def __init__(
        self, function: Any, stream: Handle, sets: Sequence[Sequence[Step]], memory: object
    ) -> None:
        self._function, self._stream, self._memory = function, stream, memory
        self._length, self._count, self._next = len(sets[0]), len(sets), 0
        self._tables, words = [], []
        for primitive, arguments in (step for steps in sets for step in steps):
            pairs = [word for number, each in arguments.items() for word in (number, each.value)]
            self._tables.append(table := (c_size_t * len(pairs))(*pairs))
            words += [primitive.value, ctypes.addressof(table), len(arguments)]
        self._steps = (c_size_t * len(words))(*words)

    def __call__(self, calls: int) -> float:
        first, self._next = self._next, (self._next + calls) % self._count
        seconds = self._function(self._stream, self._steps, self._length, self._count, first, calls)
        if seconds < 0:
            raise NotOfferedError("dnnl_primitive_execute failed")
        return float(seconds)
