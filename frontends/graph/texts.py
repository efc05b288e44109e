"""The problem for a group of operations, in the layouts that its operands already have."""

from collections.abc import Mapping, Sequence
from math import prod

from tilewright.frontends.graph.fusion import Fused, Group
from tilewright.problems import descriptors, masks, parse, post_ops, tags, terms
from tilewright.problems.drivers.pointwise import Pointwise
from tilewright.problems.drivers.sdpa import MASK_BUFFERS
from tilewright.problems.dtypes import DType
from tilewright.problems.options import strides_text
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import generic
from tilewright.problems.tensor import TensorSpec
from tilewright.problems.terms import Term
from tilewright.problems.values import dims_text, real_text, size_option

Specs = Mapping[str, TensorSpec]

_VECTOR_BITS = 128
"""A GPU's fast loads need each row to start at a multiple of this."""


def problem_for(group: Group, operands: Specs) -> Problem:
    options, descriptor = _primitive(group, operands)
    extents = (spec.shape + spec.layout.strides for spec in operands.values())
    ranges = size_option(group.result.shape, *extents)
    return parse(f"{options} {ranges} {_attributes(group, operands)} {descriptor}")


def copy(src: TensorSpec, dst: TensorSpec) -> Problem:
    """A copy into a dense layout, from one that may have gaps."""
    if src.type is DType.S64:
        return _pointwise(dst, [src], terms.load(0, src.type, terms.aligned(src.shape)))
    strides = strides_text(src, dst)
    layout = f"--strides={strides}" if strides else f"--stag={_tag(src)}"
    types = f"--sdt={src.type} --ddt={dst.type} {size_option(src.shape, src.layout.strides)}"
    return parse(f"reorder {types} {layout} --dtag={_tag(dst)} {dims_text(src.shape)}")


def pointwise(fused: Fused, sources: Sequence[TensorSpec], wanted: TensorSpec | None) -> Problem:
    """Unless a layout is `wanted`, dst lies as the largest source that is shaped like it."""
    shape, type = fused.result.shape, fused.result.type
    alike = [s for s in sources if [n == 1 for n in s.shape] == [n == 1 for n in shape]]
    model = max(alike, key=lambda s: generic(prod(s.shape)), default=TensorSpec.plain(shape, type))
    return _pointwise(
        wanted or TensorSpec(shape, type, tags.like(model, shape)), sources, fused.term
    )


def _pointwise(dst: TensorSpec, sources: Sequence[TensorSpec], term: Term) -> Problem:
    return parse(Pointwise((*sources, dst)[0], dst, tuple(sources), term).text)


def has_gaps(spec: TensorSpec) -> bool:
    return spec.span != prod(spec.shape)


def _layouts(operands: Specs, options: Mapping[str, str]) -> str:
    """The tag option of each operand, or its strides if a product can read it where it lies."""
    flags, strides = [], []
    for name, option in options.items():
        spec = operands[name]
        steps = [s for n, s in zip(spec.shape, spec.layout.strides, strict=True) if n != 1]
        aligned = all(step == 1 or step * spec.type.bits % _VECTOR_BITS == 0 for step in steps)
        in_place = has_gaps(spec) and aligned and 1 in spec.layout.strides[-2:]
        flags += [] if in_place else [f"--{option}={_tag(spec)}"]
        strides.append(spec.layout.strides if in_place else ())
    return " ".join(flags + [f"--strides={dims_text(*strides, ())}"] * any(strides))


def _tag(*specs: TensorSpec) -> str:
    return ":".join(tags.write(spec.order) for spec in specs)


def _primitive(group: Group, operands: Specs) -> tuple[str, str]:
    """The driver with its options, and the descriptor."""
    head, result, o = group.head, group.result.type, group.head.options
    sources = [operands[name] for name in head.sources]
    src, types = sources[0], ":".join(spec.type for spec in sources)
    shape, pair = dims_text(src.shape), f"--sdt={src.type} --ddt={result} --stag={_tag(src)}"
    match head.op:
        case "matmul":
            layouts = _layouts(operands, {"src": "stag", "wei": "wtag"})
            shapes = dims_text(src.shape, sources[1].shape)
            return f"matmul {layouts} {_layer(group, operands)}", shapes
        case "conv" | "deconv":
            sizes = f"mb{src.shape[0]}ic{src.shape[1]}oc{head.shape[1]}{o['window'].text}"
            groups = f"g{o['groups']}" * (o["groups"] > 1)
            options = f"--alg={o['alg']} --stag={_tag(src)} --wtag={_tag(sources[1])}"
            return f"{head.op} --dir=FWD_I {options} {_layer(group, operands)}", groups + sizes
        case "pool":
            options = f"--dt={src.type}:{result} --tag={_tag(src)} --alg={o['alg']}"
            return f"pool --dir=FWD_I {options}", descriptors.image_text(src.shape[:2]) + o[
                "window"
            ].text
        case "sdpa":
            return _attention(group, operands), dims_text(*(spec.shape for spec in sources[:3]))
        case "softmax":
            return f"softmax --dir=FWD_I {pair} --alg={o['alg']} --axis={o['axis']}", shape
        case "reduction":
            return f"reduction {pair} --alg={o['alg']}", dims_text(src.shape, head.shape)
        case "dynamic_quantize":
            strides = strides_text(src)
            layout = f"--strides={strides}" if strides else f"--stag={_tag(src)}"
            options = f"--sdt={src.type} --ddt={result} {layout} --alg={o['alg']}"
            return f"{head.op} {options}", dims_text(src.shape, o["rows"])
        case "lnorm":
            options = f"--tag={_tag(src)} --flags={o['flags']} --eps={real_text(o['eps'])}"
            return f"lnorm --dir=FWD_I --dt={src.type}:{result} {options}", shape
        case "eltwise":
            op = o["post_op"]
            options = f"--alg={op.alg} --alpha={real_text(op.alpha)} --beta={real_text(op.beta)}"
            return f"eltwise --dir=FWD_I --dt={src.type} --tag={_tag(src)} {options}", shape
        case "binary" | "concat":
            largest = max(sources, key=lambda spec: generic(spec.span))
            options = f"--alg={o['alg']}" if "alg" in o else f"--axis={o['axis']}"
            options += f" --sdt={types} --ddt={result} --stag={_tag(*sources)}"
            shapes = dims_text(*(spec.shape for spec in sources))
            return f"{head.op} {options} --dtag={_tag(largest)}", shapes
    return f"reorder {pair} --dtag={_tag(src)}", shape


def _layer(group: Group, operands: Specs) -> str:
    src, wei = operands["src"], operands["wei"]
    options = f"--dt={src.type}:{wei.type}:{group.result.type}"
    if "bia" in operands:
        options += f" --bia-dt={operands['bia'].type}"
    if wei.type.is_integer and not src.type.is_integer:
        options += f" --attr-fpmath={src.type if src.type.bits == 16 else 'strict'}:true"
    elif group.head.options["tf32"] and src.type == wei.type == "f32":
        options += " --attr-fpmath=tf32"
    return options + " --weights=variable" * (not group.head.sources["wei"].constant)


def _attention(group: Group, operands: Specs) -> str:
    """dst lies as the query does, so that joining the heads again is a view."""
    q, k, v = (operands[name] for name in ("query", "key", "value"))
    mask, scale = group.head.options["mask"], group.head.options["scale"]
    if given := operands.get("mask"):
        scores = (*q.shape[:3], k.shape[3])
        kinds = (kind for kind, m in MASK_BUFFERS.items() if masks.apply(m, scores) == given.shape)
        mask = f"{next(kinds)} --mdt={given.type}"
    layouts = _layouts(operands, {"query": "qtag", "key": "ktag", "value": "vtag"})
    options = f"{layouts} --dtag={_tag(q)} --mask={mask}" + (
        "" if scale is None else f" --sm-scale={real_text(scale)}"
    )
    return f"sdpa --dt={q.type}:{k.type}:{v.type}:{group.result.type} {options}"


def _attributes(group: Group, operands: Specs) -> str:
    ops = []
    for position, tensor in enumerate(group.post_ops):
        if spec := operands.get(f"post_op{position}"):
            ops.append(f"{tensor.options['alg']}:{spec.type}:{masks.of(spec.shape)}:{_tag(spec)}")
        elif tensor.op == "cast":
            ops.append(f"to_{tensor.type}")
        else:
            ops.append(post_ops.write(tensor.options["post_op"]))
    options = [f"--attr-post-ops={'+'.join(ops)}"]
    for kind, neutral in (("scales", 1), ("zero_points", 0)):
        entries = (
            f"{name}:{masks.of(spec.shape) or f'common:{neutral}'}:{spec.type}"
            + _groups(spec, operands.get(name))
            for name in ("src", "wei", "query", "key", "dst")
            if (spec := operands.get(f"{name}_{kind}"))
        )
        options.append(f"--attr-{kind.replace('_', '-')}={'+'.join(entries)}")
    return " ".join(options)


def _groups(scales: TensorSpec, values: TensorSpec | None) -> str:
    """How many values share each scale or zero point, unless those broadcast."""
    pairs = zip(values.shape[-2:], scales.shape[-2:], strict=True) if values else ()
    counts = tuple(1 if own in (1, size) else size // own for size, own in pairs)
    return f":{dims_text(counts)}" * (max(counts, default=1) > 1)
