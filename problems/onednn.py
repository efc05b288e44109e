"""A primitive as oneDNN logs it, today or in older versions, as benchdnn text.

A number that the log leaves out is written as `runtime`, which makes it an argument of the call.
"""

import re
from dataclasses import dataclass

from tilewright.problems import values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.values import RUNTIME

_TENSOR = re.compile(r"(\w+?)[_:](f8_e\dm\d|f4_e\dm\d|[a-z]+[0-9]+|undef):(.*)")

_DRIVERS = {
    "convolution": "conv",
    "deconvolution": "deconv",
    "inner_product": "ip",
    "gemm_api": "matmul",
    "pooling": "pool",
    "pooling_v2": "pool",
    "softmax_v2": "softmax",
    "logsoftmax": "softmax",
    "batch_normalization": "bnorm",
    "layer_normalization": "lnorm",
    "layer_normalization_v2": "lnorm",
    "group_normalization": "gnorm",
}
_DIRECTIONS = {
    "forward_training": "FWD_D",
    "forward_inference": "FWD_I",
    "forward_scoring": "FWD_I",
    "backward_data": "BWD_D",
    "backward_weights": "BWD_W",
    "backward": "BWD_DW",
}
_NAMES = {
    "data": "src",
    "diff": "diff_src",
    "diff_data": "diff_src",
    "src_layer": "src",
    "wei_layer": "wei",
    "dst_layer": "dst",
}

# For each driver, the tensors whose types or tags make up each option.
_WEIGHTED = {"dt": "src wei dst", "bia-dt": "bia", "stag": "src", "wtag": "wei", "dtag": "dst"}
_SEPARATE = {"sdt": "src", "ddt": "dst", "stag": "src", "dtag": "dst"}
_SINGLE = {"dt": "src", "tag": "src"}
_PAIRED = {"dt": "src dst", "tag": "src dst"}
_TENSOR_OPTIONS = {
    **dict.fromkeys(("conv", "deconv", "ip"), _WEIGHTED),
    **dict.fromkeys(("binary", "concat", "reduction", "softmax", "sum"), _SEPARATE),
    **dict.fromkeys(("bnorm", "eltwise", "lrn", "shuffle"), _SINGLE),
    "matmul": _WEIGHTED | {"strides": "src wei dst"},
    "brgemm": {"dt": "src wei dst"},
    "reorder": _SEPARATE | {"strides": "src dst"},
    "gnorm": _PAIRED,
    "lnorm": _PAIRED | {"stat_tag": "stats", "ss_dt": "scale"},
    "pool": {"dt": "src dst", "tag": "src"},
    "prelu": {"sdt": "src wei", "stag": "src wei"},
    "resampling": {"sdt": "src", "ddt": "dst", "tag": "src"},
    "rnn": {"tag": "src wei dst"},
    "sdpa": {
        "dt": "query key val dst",
        "mdt": "msk",
        "qtag": "query",
        "ktag": "key",
        "vtag": "val",
        "dtag": "dst",
    },
}
_UNLOGGED = {
    **dict.fromkeys(("bnorm", "gnorm", "lnorm"), ("eps",)),
    "lrn": ("alpha", "k"),
    "rnn": ("alpha", "zero-point"),
    "sum": ("scales",),
}


@dataclass
class _Tensor:
    type: str
    tag: str
    strides: str
    flags: str


@dataclass
class _Line:
    """A line on its way to text. Its `options` begin as its attributes and auxiliary field."""

    driver: str
    tensors: dict[str, list[_Tensor]]
    options: dict[str, str]
    descriptor: str

    def tensor(self, name: str) -> _Tensor:
        if name not in self.tensors:
            raise InputError(f"the line lists no {name}")
        return self.tensors[name][0]


def problem_text(record: str) -> str:
    """From the fields of a line that lie between its operation and its time."""
    _, kind, _, propagation, tensors, attributes, auxiliary, descriptor = record.split(",")
    driver = _DRIVERS.get(kind, kind)
    if kind == "transform":
        raise UnsupportedError("a ukernel's transform packs weights, which bind() does here")
    if driver not in _TENSOR_OPTIONS:
        raise UnsupportedError(f"the primitive {values.quote(kind)} is not supported")
    options = {"dir": _DIRECTIONS[propagation]} if propagation in _DIRECTIONS else {}
    options |= _attribute_options(attributes)
    options |= dict(item.partition(":")[::2] for item in auxiliary.split())
    options |= dict.fromkeys(_UNLOGGED.get(driver, ()), RUNTIME)
    line = _Line(driver, _tensors(tensors), options, descriptor)
    if driver in ("matmul", "binary"):
        line.descriptor = ":".join(descriptor.split(" ")[0].split(":")[:2])
    _broadcast(line)
    match kind:
        case "gemm_api":
            _gemm(line)
        case "brgemm":
            _brgemm(line)
        case "rnn":
            _rnn(line)
        case "sdpa":
            _sdpa(line)
        case "logsoftmax":
            options["alg"] = "logsoftmax"
        case _ if driver.endswith("norm"):  # S is scale and shift together, before version 3.
            options["flags"] = options.get("flags", "").replace("S", "CH")
    options |= _tensor_options(line)
    flags = (f"--{name}={value}" for name, value in options.items() if value.strip(":"))
    return " ".join((line.driver, *flags, line.descriptor))


def _gemm(line: _Line) -> None:
    """A BLAS call. One on integers takes an offset for each operand and for the result."""
    for name, option in (("src", "lda"), ("wei", "ldb")):
        if leading := line.options.pop(option, ""):
            tensor = line.tensor(name)
            tensor.strides = f"{leading}x1" if tensor.tag == "ab" else f"1x{leading}"
    if line.tensor("dst").type == "s32":
        line.options["attr-zero-points"] = f"src:common:{RUNTIME}+wei:common:{RUNTIME}"
        line.tensors["bia"] = [_Tensor("s32", "ab", "", "f0_mask3")]


def _brgemm(line: _Line) -> None:
    """A ukernel. With a single pair of blocks it is a matmul, which takes leading dimensions."""
    options = line.options
    line.tensor("wei").strides = ""  # They are those of oneDNN's packing, which ours replaces.
    if options.get("bs") == "1":
        line.driver = "matmul"
        del options["bs"]
        if (beta := options.pop("beta", "0")) != "0":
            if "attr-scales" in options:
                raise UnsupportedError("a ukernel that scales what it adds to is not supported")
            options["attr-post-ops"] = f"sum:{beta}+{options.get('attr-post-ops', '')}".rstrip("+")
    elif "attr-scales" in options:  # Our weights have the batch as their first dimension.
        options["attr-scales"] = options["attr-scales"].replace("wei:2:", "wei:per_oc:")


def _rnn(line: _Line) -> None:
    """The log has no mask for the scales of weights, so they are taken by channel."""
    options, tensors, layer = line.options, line.tensors, line.tensor("src").type
    names = ("src_iter", "src", "dst_iter", "dst", "bias")
    *types, bias = (tensors[name][0].type if name in tensors else layer for name in names)
    if layer in ("u8", "s8"):
        options |= {"cfg": "".join(types), "scaling": "per_oc", "scaling-proj": "per_oc"}
    elif set(types) == {layer} and (bias == layer or layer + bias == "bf16f32"):
        options["cfg"] = layer if bias == layer else layer + bias
    else:
        raise UnsupportedError(f"rnn on {':'.join(types)} with a bias of {bias} is not supported")
    if line.tensor("wei").tag not in ("abcde", "abdec"):
        line.tensor("wei").tag = "any"
    options["prop"] = options.pop("dir", "")
    options["direction"] = options.get("direction", "").rpartition("_")[2]
    options["activation"] = options.get("activation", "").removeprefix("eltwise_")
    options["with-peephole"] = str("wei_peephole" in tensors)
    options["with-projection"] = str("wei_proj" in tensors)


def _sdpa(line: _Line) -> None:
    mask = line.options.pop("msk", "").replace(":", "_")
    line.options["mask"] = re.sub(r"^(?=[12]d)", "buffer_", mask)
    if line.options.pop("scl", ""):
        line.options["sm-scale"] = RUNTIME


def _broadcast(line: _Line) -> None:
    """A stride of 0 becomes a size of 1 where the driver broadcasts; otherwise a dense tensor."""
    every = [each for group in line.tensors.values() for each in group]
    if not (repeated := [each for each in every if "0" in each.strides.split("x")]):
        return
    pair = [*line.tensors.get("src", []), *line.tensors.get("wei", [])][:2]
    quantized = {"attr-scales", "attr-zero-points"} & line.options.keys()
    if line.driver in ("matmul", "binary") and not quantized:
        shapes = [list(values.dims(part)) for part in line.descriptor.split(":")]
        for tensor, own, other in zip(pair, shapes, shapes[::-1], strict=False):
            strides = tensor.strides.split("x")[: -2 if line.driver == "matmul" else None]
            for dim, (stride, size, whole) in enumerate(zip(strides, own, other, strict=False)):
                own[dim] = 1 if stride == "0" and size == whole else size
            steps = zip(tensor.strides.split("x"), own, strict=False)
            if line.driver == "matmul" and all(step != "0" or size == 1 for step, size in steps):
                repeated = [each for each in repeated if each is not tensor]
        line.descriptor = values.dims_text(*shapes)
    for tensor in repeated:
        tensor.tag, tensor.strides = "abx", ""


def _tensors(text: str) -> dict[str, list[_Tensor]]:
    found: dict[str, list[_Tensor]] = {}
    for item in text.split():
        match = _TENSOR.fullmatch(item)
        parts = match[3].split(":") if match else []
        if not match or len(parts) < 4:
            raise InputError(f"cannot read the tensor {values.quote(item)}")
        if match[2] == "undef":
            continue
        properties, kind, tag, *rest = parts
        if kind not in ("blocked", "any") and "a" not in properties:
            if kind not in ("opaque", "rnn_packed", "wino") or not match[1].startswith("wei"):
                raise UnsupportedError(f"tensors in the {kind} format are not supported")
            properties = "a"
        strides = "" if rest[0].startswith("f") else rest.pop(0)
        flags = ":".join(rest)
        is_compensated = match[1] == "wei" and not flags.startswith("f0")
        if "a" in properties or is_compensated:
            tag, strides = "any", ""
        name = _NAMES.get(match[1], match[1])
        found.setdefault(name, []).append(_Tensor(match[2], tag, strides, flags))
    for name in list(found):  # A gradient stands for its tensor, where the line leaves that out.
        found.setdefault(name.removeprefix("diff_"), found[name])
    if "src" in found:
        found.setdefault("dst", found["src"])
    if "shift" in found:
        found.setdefault("scale", found["shift"])
    return found


def _tensor_options(line: _Line) -> dict[str, str]:
    driver, tensors, dst = line.driver, line.tensors, line.tensor("dst")
    takes_strides = "strides" in _TENSOR_OPTIONS[driver]
    if not takes_strides and any(each.strides for group in tensors.values() for each in group):
        raise UnsupportedError(f"{driver} on tensors with gaps between elements is not supported")
    if driver == "binary":
        tensors["src"] = tensors.get("src", [])[:2]  # the third is the condition of a select
    if "src_fused" in tensors:
        tensors["dst"] = [_Tensor(tensors["src_fused"][0].type, dst.tag, "", "")]
    options = {}
    for option, names in _TENSOR_OPTIONS[driver].items():
        chosen = [each for name in names.split() for each in tensors.get(name, [])]
        if option == "strides":
            options[option] = ":".join(each.strides for each in chosen)
        elif option.endswith("dt"):
            options[option] = ":".join(each.type for each in chosen)
        else:
            options[option] = ":".join("" if each.strides else each.tag for each in chosen)
    if driver == "matmul" and "bia" in tensors:
        options["bia_mask"] = tensors["bia"][0].flags.partition("_mask")[2]
    if driver == "reorder":
        kinds = {"s8": "s8s8_comp", "zp": "zp_comp"}
        found = re.findall(r":(s8|zp)m([0-9]+)", dst.flags)
        options["oflag"] = "+".join(f"{kinds[kind]}:{mask}" for kind, mask in found)
    return options


def _attribute_options(text: str) -> dict[str, str]:
    # Before version 2.3 the form was `scratchpad_mode:user;post_ops:'sum;eltwise_relu;';`.
    text = re.sub(r"post_ops:'(.*?);?'", lambda m: "attr-post-ops:" + m[1].replace(";", "+"), text)
    text = text.replace("attr-oscale:common", "attr-scales:src:common")  # a BLAS call's alpha
    options = {}
    for item in text.replace("scratchpad_mode:", "attr-scratchpad:").replace(";", " ").split():
        name, _, value = item.partition(":")
        if name in ("attr-scales", "attr-zero-points", "attr-precomputed-reductions"):
            value = "+".join(map(_quantizer, values.entries(value)))
        elif name == "attr-post-ops":
            value = "+".join(map(_post_op, values.entries(value)))
        elif name == "attr-rounding-mode":
            value = value.replace("stochastic", f"stochastic:{RUNTIME}")
        elif name == "attr-dropout":
            value = _dropout(value)
        elif name == "rnn_data_qparams":  # Our scale is its inverse, and has no default.
            continue
        elif name == "attr-oscale" or not (name.startswith("attr-") or name in ("lda", "ldb")):
            raise UnsupportedError(f"the attribute {values.quote(item)} is not supported")
        options[name] = value
    return options


def _quantizer(entry: str) -> str:
    """`ARG:MASK[:DT[:GROUPS]]` in benchdnn's form. Only version 2 and BLAS calls log a value."""
    argument, _, rest = entry.partition(":")
    mask, *others = rest.split(":")
    argument = {"val": "value"}.get(argument, argument)
    type = others[0] if others and others[0][:1].isalpha() else ""
    if mask in ("0", "common"):
        is_given = others and re.fullmatch(r"-?[0-9][-+.e0-9]*", others[0])
        return f"{argument}:common:{others[0] if is_given else RUNTIME}:{type}"
    groups = next((part for part in others if re.fullmatch(r"[0-9]+x[0-9]+", part)), "")
    rules = {"mx": "mx", "dynamic_mx": "mx", "dynamic_fp": "dynamic_fp"}
    mask = next((rules[part] for part in others if part in rules), mask)
    return f"{argument}:{mask}:{type}:{groups}"


def _post_op(entry: str) -> str:
    name, *fields = entry.split(":")
    if name.startswith("eltwise_") and len(fields) == 3:  # Version 2 could scale the result.
        return f"{name}:{fields[0]}:{fields[1]}+linear:{fields[2]}"
    if name.startswith("binary_") and len(fields) == 4 and "0" in (steps := fields[3].split("x")):
        varying = sum(1 << dim for dim, stride in enumerate(steps) if stride != "0")
        fields = [fields[0], str(values.integer(fields[1]) & varying), fields[2]]
    if name == "binary_select":  # The fields are the other value's. The condition is not logged.
        return f"select:{'.'.join(fields)}"
    return ":".join((name, *fields))


def _dropout(text: str) -> str:
    """`[TAG][:SEED_TYPE:HAS_OFFSET:HOST_SCALARS]`."""
    fields = text.split(":")
    tag = fields[0] if len(fields) in (1, 4) else ""
    return f"{RUNTIME}:{RUNTIME}:{tag}:{RUNTIME if fields[-2:-1] == ['1'] else 0}"
