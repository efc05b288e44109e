"""A bundle's kernels as the C tables that runtime/c/tables.h describes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import ascii_lowercase

from tilewright.deploy import ranges
from tilewright.exporter.packing import Packing, packing
from tilewright.exporter.plan import ExportedKernel, KernelPart, Variant
from tilewright.exporter.probes import probe
from tilewright.problems import Problem, parse
from tilewright.problems.errors import InputError
from tilewright.problems.places import PACKED
from tilewright.problems.tensor import TensorSpec
from tilewright.problems.verbose import kernel_lines
from tilewright.runtime.module import Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.runtime.signature import specs_of
from tilewright.targets.target import CPU_TARGETS, FEATURES, Target

_SLOTS = {PACKED: "SLOT_PACKED", "stream": "SLOT_STREAM", "status": "SLOT_STATUS"}
_ANY_ROWS, ROWS = -1, "rows"
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 -_:=+.,*()")


def tables(
    plans: Sequence[ExportedKernel],
    spellings: Mapping[str, list[str]],
    name: str,
    identity: int,
    architecture: str,
) -> str:
    """`spellings` has the user's own texts for each problem's."""
    modules = [part.module for plan in plans for variant in plan.variants for part in variant]
    routines = [routine for module in modules for routine in (module.run, module.pack) if routine]
    symbols = dict.fromkeys(region.symbol for routine in routines for region in routine.regions)
    most = max(len(plan.arguments) for plan in plans) + len(_SLOTS) + 1
    return "\n".join(
        (
            f"#define IDENTITY {identity}u",
            f"#define USED_FEATURES {_mask(*(module.target for module in modules))}",
            f"#define ON_DEVICE {int(plans[0].on_device)}",
            f"#define MOST_ARGUMENTS {most}",
            f"typedef {name}_kernel tw_exported;",
            f"typedef {name}_argument tw_tensor;",
            *(
                f"void {symbol}(void *const *, void *, void *, int64_t, int64_t);"
                for symbol in symbols
            ),
            *_targets(architecture),
            "static tw_exported all_kernels[] = {",
            *(f"{_kernel(plan, spellings)}," for plan in plans),
            "};\n",
        )
    )


def _targets(architecture: str) -> Iterator[str]:
    """How to detect each feature, and the features of the architecture's targets."""
    targets = [target for target in CPU_TARGETS.values() if target.architecture == architecture]
    features = (_braces((*f.word, f.bit, f.state)) for f in FEATURES.values())
    yield f"#define ALL_FEATURES {_mask(*targets)}"
    yield f"static const tw_feature all_features[] = {_braces(features)};"
    entries = (_braces((_text(target.name), _mask(target))) for target in targets)
    yield f"static const tw_target all_targets[] = {_braces(entries)};"


def _mask(*targets: Target) -> str:
    """A bit for each of `FEATURES` that any of them needs. A device's code needs none."""
    needed = (any(name in target.features for target in targets) for name in FEATURES)
    return f"{sum(bit << place for place, bit in enumerate(needed)):#x}u"


def _kernel(plan: ExportedKernel, spellings: Mapping[str, list[str]]) -> str:
    problem, specs = plan.problem, specs_of(plan.problem)
    texts = _usual_spellings(problem)
    texts += [text for each in plan.problems for text in spellings.get(each.text, [])]
    if plan.has_rows:
        families = [ranges.family(text) for text in texts]
        texts = [problem.text, *families, *map(ranges.fixed_text, families)]
    dims = [size for spec in _leading(specs) for size in spec]
    if plan.has_rows:
        dims[len(specs["src"].shape) - 2] = _ANY_ROWS
    arguments = [_argument(plan, fields) for fields in plan.arguments]
    if plan.has_rows:
        arguments.append(_struct(name=_text(ROWS), type=_text("s64"), bytes=8, read=1))
    probes = _probes(plan)
    return _struct(
        spellings=_array("char *const", [*map(_text, dict.fromkeys(texts)), 0]),
        driver=_text(problem.driver),
        dims=_array("int64_t", dims),
        dim_count=len(dims),
        arguments=_array("tw_tensor", arguments),
        argument_count=len(arguments),
        has_rows=int(plan.has_rows),
        in_place=int(problem.inplace),
        variants=_array("tw_variant", [_variant(plan, variant) for variant in plan.variants]),
        variant_count=len(plan.variants),
        probes=_array("tw_probe", probes),
        probe_count=len(probes),
        kernel_lines=_text(kernel_lines(problem)),
    )


def _usual_spellings(problem: Problem) -> list[str]:
    """C has no parser. So list the text, and it with defaults left out or written in full."""
    texts = [problem.text]
    for word in problem.text.split()[1:-1]:
        others = [""]
        if word.startswith("--dt=") and ":" not in word:
            others.append(f" {word}" + 2 * word.replace("--dt=", ":"))
        edits = [text.replace(f" {word} ", f"{other} ") for text in texts for other in others]
        texts += [text for text in edits if _means(text, problem)]
    if wei := problem.inputs.get("wei"):
        tag = f" --wtag={ascii_lowercase[: len(wei.shape)]} "
        if _means(problem.text.replace(" ", tag, 1), problem) and "--wtag" not in problem.text:
            texts += [text.replace(" ", tag, 1) for text in texts]
    return texts


def _means(text: str, problem: Problem) -> bool:
    try:
        return parse(text).text == problem.text
    except InputError:
        return False


def _leading(specs: Mapping[str, TensorSpec]) -> list[tuple[int, ...]]:
    """The shapes that identify a problem: of its first input, and of its weights."""
    return [
        specs[name].shape for name in dict.fromkeys((next(iter(specs)), "wei")) if name in specs
    ]


def _argument(plan: ExportedKernel, fields: JsonObject) -> str:
    argument, spec = Argument(**fields), specs_of(plan.problem)[fields["name"]]
    none, single, double = (argument.at({ROWS: rows}) for rows in range(3))
    growth = [a - b for a, b in zip(single.strides, none.strides, strict=True)]
    one, two = single.nbytes, double.nbytes
    shape, fallback = list(argument.shape), "0"
    if argument.ranges:
        shape[-2] = _ANY_ROWS
    elif argument.default is not None and one and not plan.on_device:
        bits = argument.default if spec.type.bits > 4 else (argument.default & 15) * 0x11
        size = spec.dtype.itemsize
        fallback = _array(f"uint{8 * size}_t", [f"[0 ... {one // size - 1}] = {bits}u"])
    return _struct(
        name=_text(argument.name),
        type=_text(spec.type),
        rank=len(shape),
        shape=_array("int64_t", shape),
        strides=_array("int64_t", none.strides),
        row_strides=_array("int64_t", growth),
        bytes=2 * one - two,
        row_bytes=two - one,
        read=int(argument.read),
        written=int(argument.written),
        packed=int(argument.name in plan.packed),
        fallback=fallback,
    )


def _variant(plan: ExportedKernel, variant: Variant) -> str:
    packed, names = packing(plan, variant), _names(plan)
    packs = [_step(module.pack, names, offset) for module, offset in packed.sections if module.pack]
    nominal = [ranges.nominal_rows(problem) if plan.has_rows else 0 for problem in plan.problems]
    parts = [
        _struct(
            rows=rows,
            last_row=last,
            run=_step(
                part.module.run, names, 0 if section is None else packed.sections[section][1]
            ),
            pack=_array("tw_step", [] if section is None else [packs[section]]),
            info=_braces(_info(plan, part, packed, here) for here in (False, True)),
        )
        for part, section, rows, last in zip(
            variant, packed.section_of, nominal, ranges.last_rows(nominal), strict=True
        )
    ]
    return _struct(
        features=_mask(variant[0].module.target),
        parts=_array("tw_part", parts),
        part_count=len(parts),
        packs=_array("tw_step", packs),
        pack_count=len(packs),
        copies=_array("size_t", [packed.copies.get(name, 0) for name in names]),
    )


def _info(plan: ExportedKernel, part: KernelPart, packed: Packing, measured_here: bool) -> str:
    choice = part.choice
    tuned = choice.seconds is not None
    return _struct(
        problem=_text(plan.problem.text),
        target=_text(choice.target.name),
        instructions=_text(part.module.instructions),
        config=_text(repr(choice.config)),
        match=_text("nearest" if tuned and not measured_here else choice.match),
        machine=_text(choice.machine.model if tuned else ""),
        seconds=choice.seconds or 0,
        threads=choice.machine.threads,
        argument_count=len(_names(plan)),
        packed_bytes=packed.size,
        layout=f"{packed.layout}u",
    )


def _step(routine: Routine, names: list[str], offset: int) -> str:
    regions = [_braces((region.symbol, region.threads)) for region in routine.regions]
    slots = [_SLOTS.get(name) or names.index(name) for name in routine.arguments]
    native = _struct(
        regions=_array("tw_region", regions),
        region_count=len(regions),
        threads=max((region.threads for region in routine.regions), default=1),
        shared_bytes=routine.shared_bytes,
        own_bytes=routine.own_bytes,
    )
    return _struct(
        routine=native, slots=_array("short", slots), slot_count=len(slots), offset=offset
    )


def _probes(plan: ExportedKernel) -> list[str]:
    names, found = _names(plan), []
    for problem in plan.problems:
        if each := probe(problem, plan.on_device):
            patterns = [each.patterns.get(name, b"") for name in names]
            samples = [_braces((names.index(name), *rest)) for name, *rest in each.samples]
            fields = _struct(
                rows=ranges.nominal_rows(problem) if plan.has_rows else 0,
                patterns=_array("tw_pattern", [_braces((_text(p), len(p))) for p in patterns]),
                samples=_array("tw_sample", samples),
                sample_count=len(samples),
            )
            found.append(fields)
    return found


def _names(plan: ExportedKernel) -> list[str]:
    return [*specs_of(plan.problem), *[ROWS] * plan.has_rows]


def _text(value: str | bytes) -> str:
    data = value.encode() if isinstance(value, str) else value
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _struct(**fields: object) -> str:
    return "\n" + _braces(f".{name} = {value}" for name, value in fields.items())


def _array(type: str, items: Sequence[object]) -> str:
    return f"(const {type}[]){_braces(items)}" if items else "0"
