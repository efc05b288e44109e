"""Prints docs/support.md, by asking each target which schedule takes one problem of each kind."""

from tilewright.problems import parse
from tilewright.problems.errors import InputError
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host

CHECKED = {
    "avx2": "Natively",
    "avx2_vnni": "With `vpdpbusd` defined in portable code, or natively on a host that has it. "
    "Its speed has not been measured",
    "avx512": "Natively; on an AVX2 host, with its instructions defined in portable code",
    "avx512_vnni": "The same",
    "avx512_bf16": "The same",
    "amx": "Natively; on an AVX2 or AVX-512 host, under an emulator of the tile instructions",
    "amx_fp16": "Only under that emulator. Its speed has not been measured",
    "neon": "Kernels and bundles under QEMU, and inner loops by `llvm-mca`. No Arm processor has "
    "run it, and its speed has not been measured",
    "neon_dotprod": "The same",
    "neon_i8mm": "The same",
    "neon_bf16": "The same",
    "cuda": "On an H100 and an H200; without a GPU, only compiled",
    "opencl:portable": "On PoCL, a CPU device; and on an H100 through NVIDIA's OpenCL driver",
    "opencl:pvc": "Only under an emulation of Intel's built-ins, written from their "
    "specifications, and compiled by `ocloc` 22.43. No Intel GPU has run it, and its speed has not "
    "been measured",
    "opencl:dg2": "The same",
}
FLOATS = ("f32", "bf16", "f16")
WEIGHTS_ONLY = "--attr-fpmath=bf16:true --attr-scales=wei:per_ocic:bf16:128x1"
PRODUCTS = (*FLOATS, "f64", "f8_e4m3", "u8:s8:u8")
KINDS = {
    "matmul": ("matmul --dt={} 256x256:256x256", (*PRODUCTS, "f4_e2m1:f4_e2m1:f32")),
    "matmul, weights only": (
        f"matmul --dt={{}} {WEIGHTS_ONLY} 16x256:256x256",
        ("bf16:s8:bf16", "bf16:s4:bf16", "bf16:f8_e4m3:bf16", "bf16:f4_e2m1:bf16"),
    ),
    "matmul, sparse": ("matmul --dt={} --encoding=csr+0.9:: 256x256:256x256", FLOATS),
    "matmul, grouped": (
        "matmul --dt={} --grouped=0:2:64+64 128x256:2x256x256",
        (*FLOATS, "f8_e4m3", "u8:s8:u8"),
    ),
    "ip": ("ip --dt={} mb256ic256oc256", PRODUCTS),
    "brgemm": ("brgemm --dt={} --bs=4 64x64:64x64", (*FLOATS, "u8:s8:s32")),
    "conv": ("conv --dt={} ic64oc64ih32kh3ph1", PRODUCTS),
    "deconv": ("deconv --dt={} ic64oc64ih32kh4sh2ph1", PRODUCTS),
    "sdpa": ("sdpa --dt={} --ktag=abdc 1x2x256x64:1x2x64x256:1x2x256x64", FLOATS),
    "rnn": ("rnn --cfg={} --alg=VANILLA_LSTM t2sic64", (*FLOATS, "u8u8u8u8")),
    **{
        text.split()[0]: (text, (*FLOATS, "s8"))
        for text in (
            "softmax --sdt={} 8x64",
            "lnorm --dt={} 8x64",
            "gnorm --dt={} g2ic8ih8",
            "bnorm --dt={} --dir=FWD_I --flags=G ic8ih8",
            "pool --dt={} ic8ih8kh2",
            "eltwise --dt={} 8x64",
            "binary --sdt={} 8x64:1x64",
            "prelu --sdt={} 8x64:1x64",
            "reduction --sdt={} 8x64:8x1",
            "resampling --sdt={} ic8ih8oh16",
            "reorder --sdt={} --dtag=ba 8x64",
            "concat --sdt={} 8x64:8x64",
            "sum --sdt={0}:{0} 8x64",
            "shuffle --dt={} --group=2 8x64",
        )
    },
    "lrn": ("lrn --dt={} ic8ih8", FLOATS),
    **{
        f"{text.split()[0]} {text.split()[1].partition('=')[2]}": (text, FLOATS[:2])
        for text in (
            "conv --dir=BWD_D --dt={} ic64oc64ih32kh3ph1",
            "conv --dir=BWD_W --dt={} ic64oc64ih32kh3ph1",
            "deconv --dir=BWD_D --dt={} ic64oc64ih32kh4sh2ph1",
            "deconv --dir=BWD_W --dt={} ic64oc64ih32kh4sh2ph1",
            "ip --dir=BWD_D --dt={} mb256ic256oc256",
            "ip --dir=BWD_W --dt={} mb256ic256oc256",
            "sdpa --dir=BWD_D --dt={} 1x2x256x64:1x2x64x256:1x2x256x64",
            "rnn --prop=BWD_DW --cfg={} --alg=VANILLA_LSTM t2sic64",
            "softmax --dir=BWD_D --sdt={0} --ddt={0} 8x64",
            "lnorm --dir=BWD_DW --dt={} --flags=CH 8x64",
            "gnorm --dir=BWD_DW --dt={} --flags=CH g2ic8ih8",
            "bnorm --dir=BWD_DW --dt={} --flags=CH ic8ih8",
            "lrn --dir=BWD_D --dt={} ic8ih8",
            "pool --dir=BWD_D --dt={} ic8ih8kh2",
            "eltwise --dir=BWD_D --dt={} 8x64",
            "prelu --dir=BWD_DW --sdt={} 8x64:1x64",
            "resampling --dir=BWD_D --sdt={0} --ddt={0} ic8ih8oh16",
            "shuffle --dir=BWD_D --dt={} --group=2 8x64",
        )
    },
}
HEAD = """# Support

`python docs/support.py` writes this page. A cell is the instruction, or else the schedule, that an
untuned problem of a usual shape gets; `-` means that it is refused. On `cuda`, `gemm`, `mixed` and
`attention` use the tensor cores, as do the products inside `recurrence` and `attention_gradient`
where their type allows. On `opencl:pvc` and `opencl:dg2`, `gemm` and `flash` use DPAS.
`tilewright check` answers for any other problem.
"""


def cell(text: str, target: str) -> str:
    try:
        problem = for_target(parse(text), target)
        config = default_config(problem, host.resolve(target, 1, runnable=False))
    except InputError:
        return "-"
    return str(config.get("dot", config.schedule))


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def page() -> str:
    lines = [HEAD, row("Primitive", "Types", *CHECKED), row(*["---"] * (2 + len(CHECKED)))]
    for name, (text, types) in KINDS.items():
        alike: dict[tuple[str, ...], list[str]] = {}
        for type in types:
            cells = tuple(cell(text.format(type), target) for target in CHECKED)
            alike.setdefault(cells, []).append(type)
        lines += [row(name, ", ".join(each), *cells) for cells, each in alike.items()]
    lines += ["", "Tests hold samples of these against their references:", ""]
    lines += [row("Target", "How its code is run"), row("---", "---")]
    return "\n".join([*lines, *(row(*pair) for pair in CHECKED.items()), ""])


if __name__ == "__main__":
    print(page(), end="")
