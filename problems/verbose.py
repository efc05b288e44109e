"""Lines of ONEDNN_VERBOSE logs, in today's form and the older ones, as benchdnn text."""

import re
from dataclasses import dataclass

from tilewright.problems import values
from tilewright.problems.errors import InputError, UnsupportedError

_MARKER = re.compile(r"\b(onednn|dnnl|mkldnn|tilewright)_verbose,")
_EVENT = re.compile(
    r"(?:v[0-9]+,)?(?:[0-9.]+,)?(?:primitive,)?(exec|create(?::\w*(?:hit|miss|blob))?),"
)
_TENSOR = re.compile(r"(\w+?)[_:](f8_e\dm\d|f4_e\dm\d|[a-z]+[0-9]+|undef):(.*)")

_DRIVERS = {
    "convolution": "conv",
    "deconvolution": "deconv",
    "inner_product": "ip",
    "pooling": "pool",
    "pooling_v2": "pool",
    "softmax_v2": "softmax",
    "logsoftmax": "softmax",
    "batch_normalization": "bnorm",
    "layer_normalization": "lnorm",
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
_NAMES = {"data": "src", "diff": "diff_src", "diff_data": "diff_src"}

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
    "reorder": _SEPARATE | {"strides": "src dst"},
    "gnorm": _PAIRED,
    "lnorm": _PAIRED | {"stat_tag": "stats", "ss_dt": "scale"},
    "pool": {"dt": "src dst", "tag": "src"},
    "prelu": {"sdt": "src wei", "stag": "src wei"},
    "resampling": {"sdt": "src", "ddt": "dst", "tag": "src"},
    "sdpa": {
        "dt": "query key val dst",
        "mdt": "msk",
        "qtag": "query",
        "ktag": "key",
        "vtag": "val",
        "dtag": "dst",
    },
}


@dataclass(frozen=True)
class Event:
    """One call or creation of a primitive. Calls of the same problem are equal events."""

    is_call: bool
    record: str
    is_ours: bool = False


@dataclass(frozen=True)
class _Tensor:
    type: str
    tag: str
    strides: str
    flags: str


def is_log_line(line: str) -> bool:
    return _marker(line) is not None


def event(line: str) -> Event | None:
    """What a line reports, or None for headers, diagnostics and other programs' lines."""
    marker = _marker(line)
    if marker is None:
        return None
    rest = line[marker.end() :].strip()
    if marker[1] == "tilewright":
        return Event(True, rest.partition(" #")[0].strip(), is_ours=True)
    match = _EVENT.match(rest)
    if match is None:
        return None
    # The time is dropped. A line that was cut short loses another field, and is reported later.
    return Event(match[1] == "exec", rest[match.end() :].rpartition(",")[0])


def translate(event: Event) -> str:
    """The benchdnn text of an event."""
    if event.is_ours:
        return event.record
    fields = event.record.split(",")
    if len(fields) != 8:
        raise InputError("the line is cut short, or mixed with other output")
    _, kind, _, propagation, tensors, attributes, auxiliary, descriptor = fields
    driver = _DRIVERS.get(kind, kind)
    if driver not in _TENSOR_OPTIONS:
        raise UnsupportedError(f"the primitive {values.quote(kind)} is not supported")
    options = {"dir": _DIRECTIONS[propagation]} if propagation in _DIRECTIONS else {}
    options |= _tensor_options(driver, _tensors(tensors))
    options |= _attribute_options(attributes)
    options |= dict(item.partition(":")[::2] for item in auxiliary.split())
    if kind == "logsoftmax":
        options["alg"] = "logsoftmax"
    if driver == "sdpa":
        options["mask"] = re.sub(r"^(?=[12]d)", "buffer_", options.pop("msk", ""))
        options["scale"] = options.pop("scl", "").partition(":")[0]
    if driver in ("matmul", "binary"):
        descriptor = ":".join(descriptor.split(" ")[0].split(":")[:2])
    flags = (f"--{name}={value}" for name, value in options.items() if value.strip(":"))
    return " ".join((driver, *flags, descriptor))


def _marker(line: str) -> re.Match[str] | None:
    if "_verbose," not in line or line.lstrip().startswith("#"):
        return None
    return _MARKER.search(line.partition(" # ")[0])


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
            raise UnsupportedError(f"tensors in the {kind} format are not supported")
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


def _tensor_options(driver: str, tensors: dict[str, list[_Tensor]]) -> dict[str, str]:
    takes_strides = "strides" in _TENSOR_OPTIONS[driver]
    if not takes_strides and any(each.strides for group in tensors.values() for each in group):
        raise UnsupportedError(f"{driver} on tensors with gaps between elements is not supported")
    if "dst" not in tensors:
        raise InputError("the line lists no tensors")
    if driver == "binary":
        tensors["src"] = tensors.get("src", [])[:2]  # the third is the condition of a select
    if "src_fused" in tensors:
        tensors["dst"] = [_Tensor(tensors["src_fused"][0].type, tensors["dst"][0].tag, "", "")]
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
        found = re.findall(r":(s8|zp)m([0-9]+)", tensors["dst"][0].flags)
        options["oflag"] = "+".join(f"{kinds[kind]}:{mask}" for kind, mask in found)
    return options


def _attribute_options(text: str) -> dict[str, str]:
    # Before version 2.3 the form was `scratchpad_mode:user;post_ops:'sum;eltwise_relu;';`.
    text = re.sub(r"post_ops:'(.*?);?'", lambda m: "attr-post-ops:" + m[1].replace(";", "+"), text)
    options = {}
    for item in text.replace("scratchpad_mode:", "attr-scratchpad:").replace(";", " ").split():
        name, _, value = item.partition(":")
        if name in ("attr-scales", "attr-zero-points", "attr-precomputed-reductions"):
            value = "+".join(_quantizer(entry, name) for entry in values.entries(value))
        elif name == "attr-dropout":
            value = "0.5:0:undef" if value.startswith("undef") else "0.5"
        elif name == "attr-oscale" or not name.startswith("attr-"):
            raise UnsupportedError(f"the attribute {values.quote(item)} is not supported")
        options[name] = value
    return options


def _quantizer(entry: str, option: str) -> str:
    """`ARG:MASK[:DT[:GROUPS]]` in benchdnn's form, which has a value after a mask of 0."""
    argument, _, rest = entry.partition(":")
    mask, *others = rest.split(":")
    argument = {"val": "value"}.get(argument, argument)
    type = others[0] if others and others[0][:1].isalpha() else ""
    if mask == "0":
        return f"{argument}:common:{int(option == 'attr-scales')}:{type}"
    groups = next((part for part in others if re.fullmatch(r"[0-9]+x[0-9]+", part)), "")
    rules = {"mx": "mx", "dynamic_mx": "mx", "dynamic_fp": "dynamic_fp"}
    mask = next((rules[part] for part in others if part in rules), mask)
    return f"{argument}:{mask}:{type}:{groups}"
