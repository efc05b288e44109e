"""A problem as one of oneDNN's primitive descriptors."""

from ctypes import c_float, c_int64
from typing import Any

from peers.onednn_library import Handle, Library, dims
from peers.side import NotOfferedError
from tilewright.problems.attributes import BinaryOp, EltwiseOp, PReluOp, SelectOp, SumOp

_RECURRENT = (
    *("src_layer", "src_iter", "src_iter_c", "weights_layer", "weights_iter", "weights_peephole"),
    *("weights_projection", "bias", "dst_layer", "dst_iter", "dst_iter_c"),
)
_ARGUMENTS = {
    "src": "SRC",
    "wei": "WEIGHTS",
    "bia": "BIAS",
    "dst": "DST",
    "src0": "SRC_0",
    "src1": "SRC_1",
    "src2": "SRC_2",
    "scale": "SCALE",
    "shift": "SHIFT",
    "mean": "MEAN",
    "variance": "VARIANCE",
    "diff_dst": "DIFF_DST",
    "diff_src": "DIFF_SRC",
    "diff_wei": "DIFF_WEIGHTS",
    "diff_bia": "DIFF_BIAS",
    **{name: name.upper() for name in _RECURRENT},
}
_ALGS = {
    "avg_np": "avg_exclude_padding",
    "avg_p": "avg_include_padding",
    "wino": "winograd",
    "softmax": "accurate",
    "logsoftmax": "log",
    "across": "across_channels",
    "within": "within_channel",
}
_FLAGS = {
    "G": "use_global_stats",
    "C": "use_scale",
    "H": "use_shift",
    "M": "rms_norm",
    "R": "fuse_norm_relu",
    "A": "fuse_norm_add_relu",
}


def argument_number(dnnl: Library, problem: Any, name: str) -> int:
    for suffix in ("scales", "zero_points"):
        if name.endswith(suffix):
            owner = argument_number(dnnl, problem, name.removesuffix(f"_{suffix}"))
            return owner | dnnl[f"ARG_ATTR_{suffix.upper()}"]
    if name.startswith("post_op"):
        index, _, condition = name.removeprefix("post_op").partition("_")
        is_prelu = isinstance(problem.attributes.post_ops[int(index)], PReluOp)
        role = "ARG_WEIGHTS" if is_prelu else "ARG_SRC_2" if condition else "ARG_SRC_1"
        return dnnl["ARG_ATTR_MULTIPLE_POST_OP_BASE"] * (int(index) + 1) | dnnl[role]
    if problem.driver == "concat" and name != "dst":
        return dnnl["ARG_MULTIPLE_SRC"] + int(name.removeprefix("src"))
    if name not in _ARGUMENTS:
        raise NotOfferedError(f"the argument {name} is not wired to oneDNN")
    return dnnl[f"ARG_{_ARGUMENTS[name]}"]


def plan(dnnl: Library, p: Any, tensors: dict[str, Handle]) -> Handle:
    """The primitive descriptor over the memory descriptors `tensors`, by argument name."""
    engine, attributes = dnnl.engine, _attributes(dnnl, p, tensors)
    src, dst = tensors.get("src"), tensors.get("dst")
    weighted = src, tensors.get("wei"), tensors.get("bia"), dst
    saves = getattr(p, "saves_statistics", False)

    def create(function: str, *arguments: Any) -> Handle:
        return dnnl.create(function, engine, *arguments, attributes)

    def forward(kind: str, *arguments: Any, version: str = "") -> Handle:
        direction = dnnl["forward_training" if saves else "forward_inference"]
        return create(f"{kind}_forward_primitive_desc_create{version}", direction, *arguments)

    def alg(kind: str) -> int:
        return dnnl[f"{kind}_{_ALGS.get(p.alg, p.alg)}"]

    def norm() -> tuple[c_float, int]:
        return c_float(p.typical("eps")), sum(dnnl[_FLAGS[flag]] for flag in p.flags)

    def window(p: Any = p) -> tuple[Any, ...]:
        return dims(d - 1 for d in p.dilations), *map(dims, zip(*p.padding, strict=True))

    match p.driver:
        case "matmul":
            return create("matmul_primitive_desc_create", *weighted)
        case "ip":
            return forward("inner_product", *weighted)
        case "conv" | "deconv":
            kind = f"{p.driver}olution"
            return forward(kind, alg(kind), *weighted, dims(p.strides), *window())
        case "backward.conv":
            geometry = dnnl["convolution_direct"], dims(p.forward.strides), *window(p.forward)
            kind, names = "weights", ("src", "diff_wei", "diff_bia", "diff_dst")
            if "diff_src" in tensors:
                kind, names = "data", ("diff_src", "wei", "diff_dst")
            function = f"convolution_backward_{kind}_primitive_desc_create"
            return create(function, geometry[0], *map(tensors.get, names), *geometry[1:], None)
        case "rnn" if p.prop == "fwd_i" and p.alg in ("vanilla_lstm", "vanilla_gru", "lbr_gru"):
            names = [n for n in _RECURRENT if p.is_lstm or n in tensors]
            way = dnnl[f"{'bi' if p.ways == 2 else 'uni'}directional_{p.direction}"]
            return forward(p.alg.removeprefix("vanilla_"), way, *map(tensors.get, names), 0)
        case "pool":
            steps = dims(p.strides), dims(p.kernel)
            return forward("pooling", alg("pooling"), src, dst, *steps, *window())
        case "eltwise":
            return forward("eltwise", alg("eltwise"), src, dst, c_float(p.alpha), c_float(p.beta))
        case "softmax" if p.alg != "softmax_inf_as_zero":
            return forward("softmax", alg("softmax"), src, dst, p.axis)
        case "lnorm":
            statistics, type = tensors.get("variance"), dnnl[p.affine_type]
            return forward(
                "layer_normalization", src, dst, statistics, type, *norm(), version="_v2"
            )
        case "gnorm":
            return forward("group_normalization", src, dst, c_int64(p.groups), *norm())
        case "bnorm":
            return forward("batch_normalization", src, dst, *norm())
        case "lrn":
            parameters = map(c_float, (p.typical("alpha"), p.beta, p.typical("k")))
            return forward("lrn", alg("lrn"), src, dst, c_int64(p.size), *parameters)
        case "prelu":
            return forward("prelu", src, tensors["wei"], dst)
        case "resampling":
            return forward("resampling", alg("resampling"), None, src, dst)
        case "shuffle":
            return forward("shuffle", src, dst, p.axis, c_int64(p.group))
        case "binary":
            sources = (tensors.get(f"src{index}") for index in range(3))
            return create("binary_primitive_desc_create_v2", alg("binary"), *sources, dst)
        case "reduction":
            parameters = map(c_float, (p.p, p.eps))
            return create(
                "reduction_primitive_desc_create", alg("reduction"), src, dst, *parameters
            )
        case "concat":
            parts = (Handle * len(p.sources))(*(tensors[name] for name in p.operands))
            return create("concat_primitive_desc_create", dst, len(parts), p.axis, parts)
        case "reorder":
            return dnnl.create(
                "reorder_primitive_desc_create", src, engine, dst, engine, attributes
            )
    raise NotOfferedError(f"{p.driver} is not wired to oneDNN")


def _attributes(dnnl: Library, problem: Any, tensors: dict[str, Handle]) -> Handle:
    given, handle = problem.attributes, dnnl.create("primitive_attr_create")

    def set(name: str, *arguments: Any) -> None:
        dnnl.call(f"primitive_attr_set_{name}", handle, *arguments)

    set("scratchpad_mode", dnnl["scratchpad_mode_user"])
    set("fpmath_mode_v2", dnnl[f"fpmath_mode_{given.fpmath}"], given.fpmath_on_integers)
    set("accumulation_mode", dnnl[f"accumulation_mode_{given.acc_mode}"])
    for kind in ("scales", "zero_points"):
        for each in getattr(given, kind):
            number, groups = argument_number(dnnl, problem, each.argument), each.groups
            set(kind, number, each.mask, len(groups), dims(groups), dnnl[each.type])
    chain = dnnl.create("post_ops_create")
    for index, op in enumerate(given.post_ops):
        operand, condition = (tensors.get(f"post_op{index}{end}") for end in ("", "_condition"))
        match op:
            case EltwiseOp():
                alg = dnnl[f"eltwise_{op.alg}"]
                dnnl.call(
                    "post_ops_append_eltwise", chain, alg, c_float(op.alpha), c_float(op.beta)
                )
            case BinaryOp():
                dnnl.call("post_ops_append_binary", chain, dnnl[f"binary_{op.alg}"], operand)
            case SelectOp():
                alg = dnnl["binary_select"]
                dnnl.call("post_ops_append_binary_v2", chain, alg, operand, condition)
            case SumOp():
                type = dnnl[op.type or "data_type_undef"]
                dnnl.call("post_ops_append_sum", chain, c_float(op.scale), op.zero_point, type)
            case PReluOp():
                dnnl.call("post_ops_append_prelu", chain, op.mask)
            case _:
                raise NotOfferedError("the dw post-op is not wired to oneDNN")
    set("post_ops", chain)
    return handle
