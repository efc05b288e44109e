"""`lang.operator`: a function over tensors, made a driver like any other."""

import contextlib
import inspect
import marshal
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes

from tilewright.dsl.expr import shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.extremes import takes_extremes
from tilewright.dsl.expr.operators import DIGEST, Trace
from tilewright.frontends.custom.forms import FORMS
from tilewright.kernels.custom import digest_of, traced
from tilewright.problems import parse, values
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.drivers import DRIVERS, OTHER_DRIVERS
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.options import Options, tag_text, tags_text, types_text
from tilewright.problems.primitive import ATTRIBUTE_OPTIONS
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import declaration as declaration_of
from tilewright.problems.tensor import TensorSpec
from tilewright.problems.typed import shape_from, type_from
from tilewright.schedules.written import Schedule

_OWN_OPTIONS = {"dt": "f32", "ddt": "", "tag": "abx", "revision": ""}
_RESERVED = ("packed", "rows", "stream", "status", "self", "partials")


def operator(
    schedule: str | type[Schedule] | Sequence[str | type[Schedule]] | None = None,
    *,
    constants: Sequence[str] = (),
    reference: Callable[..., object] | None = None,
    inputs: Callable[..., Mapping[str, object]] | None = None,
) -> Callable[[Callable[..., object]], "Operator"]:
    """Declares an operator. Its positional parameters are tensors, and its keywords are options.

    `schedule` is `contraction`, `rows`, `elementwise`, or a class of your own; by default, the
    first of those three that applies. It may also be a list, with one for each back end.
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
        self._form = next((each for each in schedules.values() if isinstance(each, str)), None)
        self._constants = (constants,) if isinstance(constants, str) else tuple(constants)
        self._source = inspect.getfile(function)
        parts = function, reference, inputs, *(each.plan for each in self.written.values())
        self._source_hash = zlib.crc32(repr([self._form, *map(_fingerprint, parts)]).encode())
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise InputError(f"{self.name} must name each parameter, without /, *args or **kwargs")
        self._inputs = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self._keywords = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        self.defaults = _OWN_OPTIONS | {name: str(value) for name, value in self._keywords.items()}
        self._check_definition()
        DRIVERS[self.name] = self

    def __call__(self, *shapes: Sequence[int], dtype: object = "f32", **keywords: float) -> Problem:
        """`dtype` is one type, or one for each input."""
        types = ":".join(map(type_from, dtype if isinstance(dtype, tuple | list) else [dtype]))
        options = " ".join(f"--{name}={values.real(str(v)):.17g}" for name, v in keywords.items())
        dims = [shape_from("each input", shape) for shape in shapes]
        options += f" {values.size_option(*dims)}"
        return parse(f"{self.name} --dt={types} {options} {values.dims_text(*dims)}")

    def build(self, options: Options, descriptor: str, name: str = "") -> Problem:
        if given := [
            option for option in ATTRIBUTE_OPTIONS if options[option] and option != "size"
        ]:
            raise UnsupportedError(f"{self.name} takes no --{given[0]}; put it in the expression")
        inputs = self._input_specs(options, descriptor)
        parameters = {
            key: options.read(
                key, (lambda t: values.integer(t, -(2**62))) if type(usual) is int else values.real
            )
            for key, usual in self._keywords.items()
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
            self._constants,
            tuple(parameters.items()),
            self._source,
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
            problem, results=tuple(outputs.items()), digest=digest, intrinsics=intrinsics
        )
        declaration = replace(declaration, problem=problem)
        expression = f"{DIGEST.sub('', script)} {self._constants}"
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
            return replace(problem, label=text, like=self._stand_in(declaration))

    def _input_specs(self, options: Options, descriptor: str) -> dict[str, TensorSpec]:
        shapes, count = [values.dims(part) for part in descriptor.split(":")], len(self._inputs)
        if len(shapes) != count or any(0 in shape for shape in shapes):
            raise InputError(f"expected a shape without zeros for each of {':'.join(self._inputs)}")
        typed = enumerate(zip(self._inputs, shapes, _types(options, "dt", count), strict=True))
        return {n: options.tensor("tag", s, t, part=(i, count)) for i, (n, s, t) in typed}

    def _output_specs(
        self,
        options: Options,
        inputs: Mapping[str, TensorSpec],
        tensors: Mapping[str, Any],
        trace: Trace,
    ) -> dict[str, TensorSpec]:
        """By default a float has the type of the first float input, and an integer is s32.

        An index or a count that is too large for that float type stays f32.
        """
        _check_names(tensors)
        real = next((s.type for s in inputs.values() if not s.type.is_integer), DType.F32)
        exact = 2 ** (ml_dtypes.finfo(real.numpy).nmant + 1)

        def usual(tensor: Any) -> DType:
            if str(tensor.dtype) == "int32":
                return DType.S32
            low, high = trace.magnitudes.span_of(tensor)
            return DType.F32 if max(-low, high) > exact else real

        types = list(map(usual, tensors.values()))
        types = _types(options, "ddt", len(types)) if options["ddt"] else types
        typed = zip(tensors.items(), types, strict=True)
        return {name: TensorSpec.plain(shape_of(tensor), type) for (name, tensor), type in typed}

    def _stand_in(self, declaration: Declaration) -> Problem | None:
        for name, form in FORMS.items():
            try:
                if self._form in (None, name):
                    return form(declaration)
            except UnsupportedError as reason:
                if self._form:
                    raise UnsupportedError(
                        f"the {name} schedule does not apply: {reason}"
                    ) from None
        return None

    def _check_definition(self) -> None:
        taken = self.name in OTHER_DRIVERS or not isinstance(DRIVERS.get(self.name, self), Operator)
        if taken or not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise InputError(f"{self.name} cannot name an operator; use a new name, in lower case")
        if not self._inputs:
            raise InputError(f"{self.name} needs a tensor parameter")
        _check_names(self._inputs)
        if unknown := set(self._constants) - set(self._inputs):
            raise InputError(f"{self.name} has no input {min(unknown)!r} to be a constant")
        for key, value in self._keywords.items():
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
    types = options.types(name, count)
    if odd := [type for type in types if type.bits in (4, 64)]:
        raise UnsupportedError(f"an operator's tensors have 8 to 32 bits an element, not {odd[0]}")
    return types


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if name in _RESERVED or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise InputError(f"{name!r} cannot name an argument; avoid {', '.join(_RESERVED)}")
