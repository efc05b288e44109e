"""A bundle's kernels as the C tables that runtime/c/tables.h describes."""

from collections.abc import Iterator, Mapping, Sequence

from tilewright.exporter import c_text as c
from tilewright.exporter.packing import Packing, packing
from tilewright.exporter.plan import Exported, ExportedKernel, Variant
from tilewright.exporter.probes import probes_of
from tilewright.exporter.spellings import Spellings
from tilewright.problems import sizes
from tilewright.problems.places import PACKED
from tilewright.problems.verbose import kernel_lines
from tilewright.runtime.module import CompiledModule, Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.signature import specs_of
from tilewright.targets.backend import OPENCL
from tilewright.targets.opencl import hardware
from tilewright.targets.target import CPU_TARGETS, FEATURES, Target

_SLOTS = {PACKED: "SLOT_PACKED", "stream": "SLOT_STREAM", "status": "SLOT_STATUS"}


def tables(
    plans: Sequence[ExportedKernel],
    spellings: Mapping[str, list[str]],
    name: str,
    identity: int,
    architecture: str,
) -> str:
    """`spellings` has the user's own texts for each problem's."""
    modules = [module for plan in plans for module in plan.modules]
    routines = [routine for module in modules for routine in (module.run, module.pack) if routine]
    symbols = dict.fromkeys(region.symbol for routine in routines for region in routine.regions)
    target = modules[0].target
    lanes = hardware.architecture(target).dpas_lanes if target.backend is OPENCL else 0
    most = max(len(_names(plan)) for plan in plans) + len(_SLOTS)
    texts = [Spellings(plan.problem, plan.given, spellings) for plan in plans]
    return "\n".join(
        (
            f"#define IDENTITY {identity}u",
            f"#define USED_FEATURES {_mask(*(module.target for module in modules))}",
            f"#define ON_DEVICE {int(plans[0].on_device)}",
            f"#define ON_OPENCL {int(target.backend is OPENCL)}",
            f"#define DPAS_LANES {lanes}",
            f"#define MOST_ARGUMENTS {most}",
            f"#define MOST_FORMS {max(len(each.forms) for each in texts) + 1}",
            f"typedef {name}_size tw_range;",
            f"typedef {name}_kernel tw_exported;",
            f"typedef {name}_argument tw_operand;",
            *(
                f"void {symbol}(void *const *, void *, void *, int64_t, int64_t);"
                for symbol in symbols
            ),
            *_targets(architecture),
            "static tw_exported all_kernels[] = {",
            *(f"{_kernel(*each)}," for each in zip(plans, texts, strict=True)),
            "};\n",
        )
    )


def _targets(architecture: str) -> Iterator[str]:
    """How to detect each feature, and the features of the architecture's targets."""
    targets = [target for target in CPU_TARGETS.values() if target.architecture == architecture]
    features = (c.braces((*f.word, f.bit, f.state)) for f in FEATURES.values())
    yield f"#define ALL_FEATURES {_mask(*targets)}"
    yield f"static const tw_feature all_features[] = {c.braces(features)};"
    entries = (c.braces((c.text(target.name), _mask(target))) for target in targets)
    yield f"static const tw_target all_targets[] = {c.braces(entries)};"


def _mask(*targets: Target) -> str:
    """A bit for each of `FEATURES` that any of them needs. A device's code needs none."""
    needed = (any(name in target.features for target in targets) for name in FEATURES)
    return f"{sum(bit << place for place, bit in enumerate(needed)):#x}u"


def _kernel(plan: ExportedKernel, spellings: Spellings) -> str:
    problem, names, specs = plan.problem, _names(plan), specs_of(plan.problem)
    leading = (specs[n].shape for n in dict.fromkeys((next(iter(specs)), "wei")) if n in specs)
    dims = [spellings.coded(size) for shape in leading for size in shape]
    tensors = [Argument(**fields) for fields in plan.arguments]
    arguments = [_argument(plan, tensor) for tensor in tensors]
    arguments += [
        c.struct(name=c.text(n), type=c.text("s64"), bytes=8, read=1) for n in problem.ranges
    ]
    shapes = [[each.nbytes, *each.shape, *each.strides] * bool(each.ranges) for each in tensors]
    forms = (
        c.braces((sizes.least(n), min(sizes.greatest(n), c.MOST), c.program([n], problem.ranges)))
        for n in spellings.forms
    )
    declared = [c.braces((c.text(r.name), r.low, r.high)) for r in problem.ranges.values()]
    probes, unchecked = _probes(plan)
    return c.struct(
        spellings=c.array("char *const", [*map(c.text, spellings.texts), 0]),
        driver=c.text(problem.driver),
        dims=c.array("int64_t", dims),
        dim_count=len(dims),
        arguments=c.array("tw_operand", arguments),
        argument_count=len(names),
        sizes=c.array("tw_range", declared),
        size_count=len(declared),
        shapes=c.array(
            "int64_t *const", [c.program(s, problem.ranges) for s in shapes if declared]
        ),
        forms=c.array("tw_form", list(forms)),
        form_count=len(spellings.forms),
        measures=c.program(problem.measures * bool(plan.variants[0][0].parts), problem.ranges),
        measure_count=len(problem.measures),
        in_place=int(problem.inplace),
        variants=c.array("tw_variant", [_variant(plan, *each) for each in plan.variants]),
        variant_count=len(plan.variants),
        probes=c.array("tw_probe", probes),
        probe_count=len(probes),
        unchecked=int(unchecked),
        kernel_lines=c.text(kernel_lines(problem)),
    )


def _argument(plan: ExportedKernel, argument: Argument) -> str:
    spec, fallback = specs_of(plan.problem)[argument.name], "0"
    if argument.default is not None and not (argument.ranges or plan.on_device) and argument.nbytes:
        bits = argument.default if spec.type.bits > 4 else (argument.default & 15) * 0x11
        size = spec.dtype.itemsize
        fallback = c.array(
            f"uint{8 * size}_t", [f"[0 ... {argument.nbytes // size - 1}] = {bits}u"]
        )
    (size, growth), *steps = (_line(n, plan) for n in (argument.nbytes, *argument.strides))
    return c.struct(
        name=c.text(argument.name),
        type=c.text(spec.type),
        rank=len(argument.shape),
        shape=c.shape(argument.shape),
        strides=c.array("int64_t", [start for start, _ in steps]),
        row_strides=c.array("int64_t", [step for _, step in steps]),
        bytes=size,
        row_bytes=growth,
        read=int(argument.read),
        written=int(argument.written),
        packed=int(argument.name in plan.packed),
        fallback=fallback,
    )


def _line(number: int, plan: ExportedKernel) -> tuple[int, int]:
    """As a start and a step for each unit of the kernel's one size, if it is that simple."""
    if not isinstance(number, sizes.Size):
        return number, 0
    if len(plan.problem.ranges) == 1:
        [name] = plan.problem.ranges
        one, two, *more = (sizes.evaluated(number, {name: n}) for n in (1, 2, 3, 1000))
        if more == [one + n * (two - one) for n in (2, 999)]:
            return 2 * one - two, two - one
    return c.VARIES, 0


def _variant(plan: ExportedKernel, variant: Variant, module: CompiledModule) -> str:
    packed, names = packing(plan, variant, module), _names(plan)

    def part(choice: Exported, limits: Sequence[int | None] = ()) -> str:
        point = choice.problem.sample_point.values() if choice.problem.is_part else ()
        return c.struct(
            at=c.array("int64_t", list(point)),
            limits=c.array("int64_t", [c.MOST if n is None else min(n, c.MOST) for n in limits]),
            info=c.braces(_info(plan, choice, module, packed, here) for here in (False, True)),
        )

    return c.struct(
        features=_mask(module.target),
        machine=c.text(variant.whole.machine.model if variant.is_tuned else ""),
        run=_step(module.run, names, packed.offset),
        pack=c.array("tw_step", [_step(module.pack, names, packed.offset)] if module.pack else []),
        copies=c.array("size_t", [packed.copies.get(name, 0) for name in names]),
        whole=part(variant.whole),
        parts=c.array("tw_part", [part(choice, each.limits) for each, choice in variant.parts]),
    )


def _info(
    plan: ExportedKernel, choice: Exported, module: CompiledModule, packed: Packing, here: bool
) -> str:
    tuned = choice.seconds is not None
    return c.struct(
        problem=c.text(plan.problem.text),
        target=c.text(choice.target.name),
        instructions=c.text(module.instructions),
        config=c.text(repr(choice.config)),
        match=c.text("nearest" if tuned and not here else choice.match),
        machine=c.text(choice.machine.model if tuned else ""),
        seconds=choice.seconds or 0,
        threads=choice.machine.threads,
        argument_count=len(_names(plan)),
        packed_bytes=packed.size,
        layout=f"{packed.layout}u",
    )


def _step(routine: Routine, names: list[str], offset: int) -> str:
    regions = [c.braces((region.symbol, region.threads)) for region in routine.regions]
    slots = [_SLOTS.get(name) or names.index(name) for name in routine.arguments]
    shared, own = (
        min(sizes.greatest(n), 1 << 50) for n in (routine.shared_bytes, routine.own_bytes)
    )
    native = c.struct(
        regions=c.array("tw_region", regions),
        region_count=len(regions),
        threads=max((region.threads for region in routine.regions), default=1),
        shared_bytes=shared,
        own_bytes=own,
        needs=c.array("int64_t", routine.needs),
    )
    return c.struct(
        routine=native, slots=c.array("short", slots), slot_count=len(slots), offset=offset
    )


def _probes(plan: ExportedKernel) -> tuple[list[str], bool]:
    """Those that there are, and whether any is missing."""
    names, found = _names(plan), []
    wanted = list(probes_of(plan))
    for point, each in wanted:
        if each:
            patterns = [each.patterns.get(name, b"") for name in names]
            samples = [c.braces((names.index(name), *rest)) for name, *rest in each.samples]
            fields = c.struct(
                sizes=c.array("int64_t", [point[name] for name in plan.problem.ranges]),
                patterns=c.array("tw_pattern", [c.braces((c.text(p), len(p))) for p in patterns]),
                samples=c.array("tw_sample", samples),
                sample_count=len(samples),
            )
            found.append(fields)
    return found, len(found) < len(wanted)


def _names(plan: ExportedKernel) -> list[str]:
    return [*specs_of(plan.problem), *plan.problem.ranges]
