"""`lang.operator`: a function over tensors, made a driver like any other."""

import contextlib
import inspect
import marshal
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsIndex, cast

import cloudpickle
import ml_dtypes

from tilewright.dsl.expr import shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.extremes import takes_extremes
from tilewright.dsl.expr.operators import DIGEST, Trace
from tilewright.frontends.custom.forms import FORMS
from tilewright.frontends.custom.lines import suits_lines
from tilewright.kernels.custom import digest_of, traced
from tilewright.problems import parse, values
from tilewright.problems.custom import Custom, blaming, defined
from tilewright.problems.drivers import DRIVERS, OTHER_DRIVERS
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.options import Options, tag_text, tags_text, types_text
from tilewright.problems.primitive import ATTRIBUTE_OPTIONS
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import declaration as declaration_of
from tilewright.problems.tensor import TensorSpec
from tilewright.problems.typed import is_boolean, shape_from, type_from
from tilewright.schedules.written import Schedule

_OWN_OPTIONS = {"dt": "f32", "ddt": "", "tag": "abx", "revision": ""}
_INTEGERS = {"int32": DType.S32, "int64": DType.S64}
_RESERVED = ("packed", "rows", "stream", "status", "self", "partials")


def operator(
    schedule: str | type[Schedule] | Sequence[str | type[Schedule]] | None = None,
    *,
    constants: Sequence[str] = (),
    reference: Callable[..., object] | None = None,
    inputs: Callable[..., Mapping[str, object]] | None = None,
) -> Callable[[Callable[..., object]], "Operator"]:
    """Declares an operator. Its positional parameters are tensors, and its keywords are options.

    `schedule` names a stock schedule, such as `contraction`, `rows` or `lines`, or is a class of
    your own; by default, it is the first that suits. A list gives one for each back end.
    `constants` may be packed once. `reference` takes the same arguments as float64 arrays.
    `inputs` takes them as random arrays, and returns by name those that the check is to use.
    """
    schedules: dict[str, str | type[Schedule]] = {}
    given: Sequence[Any] = (
        [] if schedule is None else schedule if isinstance(schedule, list | tuple) else [schedule]
    )
    for each in given:
        written = isinstance(each, type) and issubclass(each, Schedule)
        if not written and each not in (*FORMS,):
            raise InputError(f"write @operator() or give it {', '.join(FORMS)} or a Schedule class")
        if written and inspect.isabstract(each):
            raise InputError(f"{each.__name__} needs a method plan(self, loops, c)")
        if (backend := getattr(each, "backend", "cpu")) in schedules:
            raise InputError(
                f"an operator has one schedule for each back end, not two for {backend}"
            )
        schedules[backend] = each
    if not all(each is None or callable(each) for each in (reference, inputs)):
        raise InputError("reference and inputs are functions of the operator's own arguments")
    return lambda function: Operator(function, schedules, constants, reference, inputs)


class Operator:
    """Call it with the shapes of its inputs to get a problem."""

    def __init__(
        self,
        function: Callable[..., object],
        schedules: Mapping[str, str | type[Schedule]],
        constants: Sequence[str],
        reference: Callable[..., object] | None,
        inputs: Callable[..., Mapping[str, object]] | None,
    ) -> None:
        self.function, self.reference, self.name = function, reference, function.__name__
        self.inputs, self.schedules = inputs, schedules
        self.written = {name: each for name, each in schedules.items() if isinstance(each, type)}
        self.form = next((each for each in schedules.values() if isinstance(each, str)), None)
        self.constants = (constants,) if isinstance(constants, str) else tuple(constants)
        parts = function, reference, inputs, *(each.plan for each in self.written.values())
        self._source_hash = zlib.crc32(repr([self.form, *map(_fingerprint, parts)]).encode())
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise InputError(f"{self.name} must name each parameter, without /, *args or **kwargs")
        self.tensors = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self.keywords = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        self.defaults = _OWN_OPTIONS | {name: str(value) for name, value in self.keywords.items()}
        self._check_definition()
        DRIVERS[self.name] = self

    def __call__(self, *shapes: Sequence[int], dtype: object = "f32", **keywords: float) -> Problem:
        """`dtype` is one type, or one for each input."""
        given = dtype if isinstance(dtype, tuple | list) else [dtype]
        types = ":".join("bool" if is_boolean(each) else type_from(each) for each in given)
        return self.parsed(shapes, f"--dt={types}", keywords)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Another process runs the file that defines it or, if none does, is sent its code."""
        scope = getattr(self.function, "__globals__", {})
        file = scope.get("__file__") if scope.get(self.name) is self else None
        if file and file == inspect.getfile(self.function) and Path(file).is_file():
            return defined, (self.name, file)
        if module := sys.modules.get(scope.get("__name__", "")):  # A worker may not find it.
            cloudpickle.register_pickle_by_value(module)
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        DRIVERS.setdefault(self.name, self)

    def parsed(
        self, shapes: Sequence[Sequence[int]], flags: str, keywords: Mapping[str, float]
    ) -> Custom:
        """By way of its text, which checks everything."""
        options = " ".join(f"--{name}={values.real(str(v)):.17g}" for name, v in keywords.items())
        dims = [shape_from("each input", shape) for shape in shapes]
        options += f" {values.size_option(*dims)}"
        DRIVERS[self.name] = self  # Another of its name may have been defined since.
        return cast(Custom, parse(f"{self.name} {flags} {options} {values.dims_text(*dims)}"))

    def build(self, options: Options, descriptor: str, name: str = "") -> Problem:
        if given := [option for option in ATTRIBUTE_OPTIONS if options[option]]:
            raise UnsupportedError(f"{self.name} takes no --{given[0]}; put it in the expression")
        inputs = self._input_specs(options, descriptor)
        parameters = {
            key: options.read(
                key, (lambda t: values.integer(t, -(2**62))) if type(usual) is int else values.real
            )
            for key, usual in self.keywords.items()
        }
        return self.problem(inputs, parameters, options, name)

    def problem(
        self,
        inputs: Mapping[str, TensorSpec],
        parameters: Mapping[str, float],
        options: Options,
        name: str = "",
    ) -> Custom:
        """Trace the function. Of the `options`, only `ddt` and `revision` are read."""
        problem = Custom(
            self.name,
            tuple(inputs.items()),
            (),
            self.constants,
            tuple(parameters.items()),
            self._source_hash,
            name=name,
            definition=self,
        )
        as_written, declaration, trace = traced(problem)
        outputs = self._output_specs(options, inputs, declaration.outputs, trace)
        with blaming(self.function):
            script, digest = as_written.script(), digest_of(declaration)
        intrinsics = tuple(dict.fromkeys(DIGEST.findall(script)))
        problem = replace(
            problem,
            results=tuple(outputs.items()),
            digest=digest,
            intrinsics=intrinsics,
            needs_wide_integers=trace.is_wide,
        )
        declaration = replace(declaration, problem=problem)
        expression = f"{DIGEST.sub('', script)} {self.constants}"
        revision = f"{zlib.crc32(expression.encode()):08x}"
        if options["revision"] not in ("", revision):
            raise UnsupportedError(f"the expression of {self.name} has been edited since")
        written = {
            "size": declaration_of(problem.ranges),
            "dt": types_text(*inputs.values()),
            "ddt": types_text(*outputs.values()),
            "tag": tags_text(*inputs.values()) if any(map(tag_text, inputs.values())) else "",
            **{
                key: f"{value:.17g}" if type(value) is int else values.real_text(value)
                for key, value in parameters.items()
            },
            "revision": revision,
        }
        flags = (f"--{key}={value}" for key, value in written.items() if value)
        text = " ".join((self.name, *flags, values.dims_text(*(s.shape for s in inputs.values()))))
        problem = replace(problem, has_extremes=any(map(takes_extremes, declaration.tensors())))
        with blaming(self.function):
            is_named = self.form == "lines" or (self.form == "rows" and len(outputs) > 1)
            like = None if is_named else self._stand_in(declaration)
            if is_named or (self.form is None and suits_lines(declaration, like)):
                return replace(problem, label=text, in_lines=True)
            return replace(problem, label=text, like=like)

    def _input_specs(self, options: Options, descriptor: str) -> dict[str, TensorSpec]:
        shapes, count = [values.dims(part) for part in descriptor.split(":")], len(self.tensors)
        if len(shapes) != count or any(0 in shape for shape in shapes):
            raise InputError(f"expected a shape without zeros for each of {':'.join(self.tensors)}")
        typed = enumerate(zip(self.tensors, shapes, _types(options, "dt", count), strict=True))
        return {n: options.tensor("tag", s, t, part=(i, count)) for i, (n, s, t) in typed}

    def _output_specs(
        self,
        options: Options,
        inputs: Mapping[str, TensorSpec],
        tensors: Mapping[str, Any],
        trace: Trace,
    ) -> dict[str, TensorSpec]:
        """By default a float has the type of the first float input, and an integer is s32 or s64.

        A cast gives its own type. An index or a count too large for that float type stays f32.
        """
        _check_names(tensors)
        floats = (s.type for s in inputs.values() if not s.type.is_integer)
        real = next((type for type in floats if type not in (DType.F4_E2M1, DType.E8M0)), DType.F32)
        exact = 2 ** (ml_dtypes.finfo(real.numpy).nmant + 1)

        def usual(tensor: Any) -> DType:
            if type := trace.types.get(tensor.name) or _INTEGERS.get(str(tensor.dtype)):
                return type
            low, high = trace.magnitudes.span_of(tensor)
            return DType.F32 if max(-low, high) > exact else real

        types = list(map(usual, tensors.values()))
        types = _types(options, "ddt", len(types)) if options["ddt"] else types
        typed = list(zip(tensors.items(), types, strict=True))
        for (name, tensor), type in typed:
            wide = str(tensor.dtype) == "int64"
            if type in (DType.E8M0, DType.F4_E2M1) or (
                type.is_integer and wide != (type is DType.S64)
            ):
                raise UnsupportedError(f"{name} cannot be stored as {type}; use lang.cast() on it")
        return {name: TensorSpec.plain(shape_of(tensor), type) for (name, tensor), type in typed}

    def _stand_in(self, declaration: Declaration) -> Problem | None:
        for name, form in FORMS.items():
            try:
                if self.form in (None, name):
                    return form(declaration)
            except UnsupportedError as reason:
                if self.form:
                    raise UnsupportedError(
                        f"the {name} schedule does not apply: {reason}"
                    ) from None
        return None

    def _check_definition(self) -> None:
        taken = self.name in OTHER_DRIVERS or not isinstance(DRIVERS.get(self.name, self), Operator)
        if taken or not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise InputError(f"{self.name} cannot name an operator; use a new name, in lower case")
        if not self.tensors:
            raise InputError(f"{self.name} needs a tensor parameter")
        _check_names(self.tensors)
        if unknown := set(self.constants) - set(self.tensors):
            raise InputError(f"{self.name} has no input {min(unknown)!r} to be a constant")
        for key, value in self.keywords.items():
            if type(value) not in (int, float) or key in (*_OWN_OPTIONS, "dtype"):
                raise InputError(f"the option {key} needs a name of its own and a numeric default")


def _fingerprint(function: Any) -> object:
    """Changes with a function's file, or at the prompt with its code, and with its numbers."""
    if (code := getattr(function, "__code__", None)) is None:
        return repr(function)
    file, scope = Path(code.co_filename), function.__globals__
    known = [scope.get(name) for name in code.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not yet assigned.
            known.append(cell.cell_contents)
    numbers = [value for value in known if isinstance(value, int | float)]
    source = file.read_bytes() if file.is_file() else marshal.dumps(code, 2)
    return zlib.crc32(source), code.co_firstlineno, numbers


def _types(options: Options, name: str, count: int) -> list[DType]:
    """A boolean is a u8 that holds 0 or 1."""
    parts = ["u8" if is_boolean(part) else part for part in options.parts(name, count)]
    types = options.read(name, lambda _: list(map(values.dtype, parts)))
    if DType.F64 in types:
        raise UnsupportedError("an operator's floats have at most 32 bits, not f64")
    return types


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if name in _RESERVED or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise InputError(f"{name!r} cannot name an argument; avoid {', '.join(_RESERVED)}")
