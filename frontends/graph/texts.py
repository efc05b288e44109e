"""The problem for a group of operations, in the layouts that its operands already have."""

from collections.abc import Mapping

from tilewright.frontends.graph.fusion import Group
from tilewright.problems import descriptors, masks, parse, post_ops, tags
from tilewright.problems.drivers.sdpa import MASK_BUFFERS
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.options import strides_text
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import generic
from tilewright.problems.tensor import TensorSpec
from tilewright.problems.values import dims_text, real_text, size_option

Specs = Mapping[str, TensorSpec]


def problem_for(group: Group, operands: Specs) -> Problem:
    options, descriptor = _primitive(group, operands)
    ranges = size_option(group.result.shape, *(spec.shape for spec in operands.values()))
    return parse(f"{options} {ranges} {_attributes(group, operands)} {descriptor}")


def copy(src: TensorSpec, dst: TensorSpec) -> Problem:
    """A reorder into a dense layout, from one that may have gaps."""
    strides = strides_text(src, dst)
    layout = f"--strides={strides}" if strides else f"--stag={_tag(src)}"
    types = f"--sdt={src.type} --ddt={dst.type} {size_option(src.shape, src.layout.strides)}"
    return parse(f"reorder {types} {layout} --dtag={_tag(dst)} {dims_text(src.shape)}")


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
            return f"matmul {_layer(group, operands)}", dims_text(src.shape, sources[1].shape)
        case "conv":
            sizes = f"mb{src.shape[0]}ic{src.shape[1]}oc{head.shape[1]}{o['window'].text}"
            groups = f"g{o['groups']}" * (o["groups"] > 1)
            return f"conv --dir=FWD_I --alg={o['alg']} {_layer(group, operands)}", groups + sizes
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
    options = (
        f"--dt={src.type}:{wei.type}:{group.result.type} --stag={_tag(src)} --wtag={_tag(wei)}"
    )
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
        if (kind := next(kinds, None)) is None:
            raise UnsupportedError(f"no mask of {list(given.shape)} for scores of {list(scores)}")
        mask = f"{kind} --mdt={given.type}"
    layouts = f"--qtag={_tag(q)} --ktag={_tag(k)} --vtag={_tag(v)} --dtag={_tag(q)}"
    options = f"{layouts} --mask={mask}" + (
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
            for name in ("src", "wei", "dst")
            if (spec := operands.get(f"{name}_{kind}"))
        )
        options.append(f"--attr-{kind.replace('_', '-')}={'+'.join(entries)}")
    return " ".join(options)
