"""An exported bundle, called through its C interface."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache, cached_property, lru_cache, partial
from math import prod
from typing import Any

from tilewright.problems.errors import InputError, TilewrightError, UnsupportedError
from tilewright.runtime.portable import manifest
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.bundled_model import BundledModel, Opened, open_model
from tilewright.runtime.portable.kernel import PACKED, EntryPoint, Kernel
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.manifest import JsonObject

_ERRORS = {3: UnsupportedError, 6: MemoryError, 7: TilewrightError, 8: TilewrightError}
_ERRORS |= {9: UnsupportedError}
_READ_AT_LOAD = ("TILEWRIGHT_MAX_TARGET", "TILEWRIGHT_VERBOSE")
_OPTIONS_WORDS, _MOST_SIZES = 8, 128
_TEXTS = ("problem", "target", "instructions", "config", "match", "machine")


class _Info(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in _TEXTS),
        ("seconds", c_double),
        ("threads", c_int),
        ("argument_count", c_int),
        ("packed_bytes", c_size_t),
    )


class Bundle:
    """`problems` lists the texts of its kernels."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._manifest, self._code = manifest.read(folder := os.fspath(folder))
        edited = InputError(f"{folder}: {manifest.MANIFEST} was edited; export the bundle again")
        if self._manifest["library"].get("identity") != manifest.identity(self._manifest):
            raise edited
        if (architecture := self._manifest["architecture"]) != os.uname().machine:
            raise UnsupportedError(f"{folder} is for {architecture}, not {os.uname().machine}")
        settings = tuple(map(os.environ.get, _READ_AT_LOAD))
        self._library = _loaded(self._code, self._manifest["library"]["file"], settings)
        if self._function("identity", c_uint32)() != self._manifest["library"]["identity"]:
            raise edited
        self._folder = os.path.abspath(folder)
        self._invoke = partial(_invoke, self._library, self._manifest["name"])
        self._entries = {entry["problem"]: entry for entry in self._manifest["kernels"]}
        self._on_device = ":" in self._manifest["targets"][0]  # As in BACKEND:ARCHITECTURE.
        self.problems: tuple[str, ...] = tuple(self._entries)

    def kernel(
        self, problem: object, *, threads: int | None = None, strict: bool = False
    ) -> Kernel:
        """The kernel for a problem's text. If `strict`, only one measured on this processor."""
        text = str(problem)
        for entry in self._entries.values() if text not in self._entries else ():
            if entry["key"] == text and entry["called_as_key"]:
                text = entry["problem"]
        return self._kernel(text, threads, strict, {})

    def model(self, *, threads: int | None = None) -> BundledModel:
        """The bundle's model, with new state if it has any. All share one map of the weights."""
        options, opened = _options(threads), self._model
        entry = self._manifest["model"]
        declared = self._entries[entry["kernel"]].get("sizes", "")
        return BundledModel(self._invoke, opened, entry, declared, options)

    @cached_property
    def _model(self) -> Opened:
        if "model" not in self._manifest:
            raise InputError(f"{self._folder} has no model, only kernels; use kernel()")
        return open_model(self._invoke, self._folder)

    def self_check(self) -> None:
        """Run all the code that this host can. Raises unless every kernel was found right."""
        if "model" in self._manifest:
            self._invoke("model_self_check", self._model.handle)
        else:
            self._invoke("self_check")
        if "package" not in self._manifest and all(map(_had_no_probe, self._entries.values())):
            raise UnsupportedError("nothing was checked: the bundle has no samples; export again")

    def _kernel(
        self, text: str, threads: int | None, strict: bool, defaults: dict[str, int | None]
    ) -> Kernel:
        options = _options(threads)
        if self._on_device:
            raise UnsupportedError(
                "use tilewright.deploy.load for a GPU's kernels, or call them from C"
            )
        handle, at = c_void_p(), (c_int64 * _MOST_SIZES)()
        asked = text.encode(), int(strict), byref(handle)
        if is_fixed_format := self._manifest[manifest.FORMAT_FIELD] == manifest.FIXED_FORMAT:
            self._check(self._function("find")(*asked))
        else:
            self._check(self._function("find_sizes")(*asked, at, _MOST_SIZES))
        describe = self._function("describe", POINTER(_Info))
        entry = self._entries[describe(handle, c_int64(0)).contents.problem.decode()]
        if is_fixed_format:
            info = describe(handle, c_int64(_rows(text) if entry["rows"] else 0)).contents
        else:
            info = self._function("describe_at", POINTER(_Info))(handle, at).contents
        about = {name: getattr(info, name).decode() for name in _TEXTS}
        knobs = (knob.split("=", 1) for knob in about["config"].split())
        about["config"] = {name: int(v) if v.lstrip("-").isdecimal() else v for name, v in knobs}

        arguments = [
            Argument(**{**fields, "default": defaults.get(fields["name"], fields["default"])})
            for fields in map(manifest.argument, entry["arguments"])
        ]
        ranges = manifest.ranges(entry)
        names = [argument.name for argument in arguments] + list(ranges)
        run, pack = (self._caller(name, handle, options) for name in ("run", "pack"))
        unpacked = EntryPoint([*names, None], run)
        if not (packed := entry["packed"]):
            return Kernel(about, arguments, unpacked, unpacked=unpacked, ranges=ranges)
        return Kernel(
            about,
            arguments,
            EntryPoint([*(None if name in packed else name for name in names), PACKED], run),
            EntryPoint([*(name if name in packed else None for name in names), PACKED], pack),
            info.packed_bytes,
            unpacked,
            ranges,
        )

    def _caller(self, name: str, handle: c_void_p, options: object) -> Callable[[bytes], None]:
        """A C function over a table of the arguments and then the packed weights."""
        function, kernel = self._function(name), c_void_p.from_param(handle.value)

        def call(table: bytes) -> None:
            if status := function(kernel, table, _pointer(table[-8:]), options):
                self._check(status)

        return call

    def _function(self, name: str, result: type | None = c_int) -> Any:
        function = self._library.symbols[f"{self._manifest['name']}_{name}"]
        function.restype = result
        return function

    def _check(self, status: int) -> None:
        _raise_for(self._library, self._manifest["name"], status)


def _invoke(library: Library, prefix: str, name: str, *arguments: object) -> None:
    """Call a function that gives a status, or one that closes something and gives nothing."""
    status = getattr(library.symbols, f"{prefix}_{name}")(*arguments)
    _raise_for(library, prefix, 0 if name.endswith("_close") else status)


def _raise_for(library: Library, prefix: str, status: int) -> None:
    if status:
        (message := library.symbols[f"{prefix}_message"]).restype = c_char_p
        raise _ERRORS.get(status, InputError)(message().decode(errors="replace"))


def _options(threads: int | None) -> object:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
        raise InputError(f"threads is {threads!r}; use a whole number from 1 to 1024")
    return (c_size_t * _OPTIONS_WORDS)(threads) if threads else None


@lru_cache(maxsize=4096)
def _pointer(word: bytes) -> object:
    """Remembered, because making one takes as long as the call that it is for."""
    return c_void_p.from_param(int.from_bytes(word, "little"))


def _had_no_probe(entry: JsonObject) -> bool:
    """Whether the self-check passes over a kernel, in a bundle whose manifest lists no package."""
    text, sizes = entry["problem"], (prod(each["shape"]) for each in entry["arguments"])
    indexed = " --encoding=" in text or " --grouped=" in text
    return text.startswith("graph ") or indexed or max(sizes) > 2**27


def _rows(text: str) -> int:
    """M, of a matmul whose text ends in [batch x] M x K : ... Format 1 has no other size."""
    return int(text.split()[-1].partition(":")[0].lower().split("x")[-2].replace("*", "0"))


@cache
def _loaded(code: bytes, name: str, settings: tuple[str | None, ...]) -> Library:
    """A library is never unloaded, so it is loaded again only to see other `settings`."""
    return Library(code, name, permanent=True)
