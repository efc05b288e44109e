"""Seeded properties: text and keys parse back, and damaged text raises only InputError."""

import random
from collections import Counter

from tilewright.problems import parse
from tilewright.problems.drivers import DRIVERS
from tilewright.problems.errors import InputError

# Other tests add operators of their own.
BUILT_IN = {name: driver for name, driver in DRIVERS.items() if isinstance(driver, type)}
TYPES = ("f32", "f32", "bf16", "s8", "u8")
TAGS = ("any", "abx", "axb", "xba", "bax", "aBx4b", "ABx2b3a2b")
POST_OPS = (
    *("relu:0.1", "clip:-1e-7:1e+30", "sum:0.5", "add:f32:per_tensor", "mul:s8:3:bax"),
    *("prelu:per_oc", "select:f32.per_oc:13.axb", "max:bf16:per_tensor:aBx4b", "dw:k3s2p1:bf16"),
)
CHOICES = {
    **dict.fromkeys(("dt", "sdt", "ddt", "bia-dt", "ss_dt", "mdt"), TYPES),
    **dict.fromkeys(("tag", "stag", "wtag", "dtag", "stat_tag", "ktag"), TAGS),
    **dict.fromkeys(("axis", "bia_mask", "mb", "group", "bs", "p"), ("1", "2", "3")),
    "dir": ("FWD_I", "FWD_D"),
    "flags": ("G", "CH", "GC"),
    "weights": ("variable",),
    "mask": ("buffer", "causal_top_left"),
    "inplace": ("true",),
    "prop": ("FWD_D", "BWD_DW"),
    "cfg": ("bf16f32", "u8u8u8f32"),
    "direction": ("right2left", "concat"),
    "trivial-strides": ("false",),
    "scaling": ("per_oc",),
    "encoding": ("", "", "csr+0.95::", ":coo+0.5:"),
}


def random_text(rng):
    driver = rng.choice(list(BUILT_IN))
    options = [
        f"--{name}={rng.choice(CHOICES[name])}"
        for name in BUILT_IN[driver].defaults
        if name in CHOICES and rng.random() < 0.5
    ]
    if rng.random() < 0.4:
        options.append("--attr-post-ops=" + "+".join(rng.sample(POST_OPS, rng.randint(1, 3))))
    if rng.random() < 0.3:
        options.append(
            "--attr-scales=" + rng.choice(("dst:common:0.3:bf16", "wei:per_oc", "src:1"))
        )
    if rng.random() < 0.1:
        options.append(rng.choice(("--attr-dropout=0.1:7", "--attr-rounding-mode=dst:stochastic")))
    if driver == "rnn":  # It takes few of the options above.
        options = [o for o in options if not o.startswith(("--attr", "--flags"))]
        options.append(f"--alg={rng.choice(('VANILLA_RNN', 'VANILLA_LSTM', 'LBR_GRU'))}")
    if driver == "pointwise":
        expressions = ("gt(src0;src1)", "where(lt(i0;2);src0;elu(src1;1e-3))", "mul(src1;-inf)")
        options.append(f"--expr=add(src0;{rng.choice(expressions)})")
    return " ".join((driver, *options, random_descriptor(rng, driver)))


def random_descriptor(rng, driver):
    def size():
        return rng.choice((1, 1, 2, 3, 6))

    def text(*shapes):
        return ":".join("x".join(map(str, shape)) for shape in shapes)

    def image(keys):
        axes = rng.choice(("w", "h", "hw", "dhw"))
        return f"mb{size()}ic{2 * size()}" + "".join(f"{k}{a}{size()}" for a in axes for k in keys)

    shape = [size() for _ in range(rng.randint(2, 5))]
    narrow = [rng.choice((1, each)) for each in shape]
    b, m, k, n = (size() for _ in range(4))
    return {
        "matmul": text(shape, [*narrow[:-2], shape[-1], n]),
        "brgemm": text((m, k), (k, n)),
        "sdpa": text((b, 2, m, k), (b, 1, k, n), (b, 1, n, k)),
        "concat": text(shape, shape, shape),
        "pointwise": text(shape, shape, narrow),
        "ip": f"oc{n}{image('i')}",
        "rnn": f"l{size()}t{b}mb{m}sic{n}",
        "pool": image("iksp"),
        "resampling": image("io"),
        "gnorm": f"g2{image('i')}eps1e-05",
        **dict.fromkeys(("bnorm", "lrn"), image("i")),
        **dict.fromkeys(("conv", "deconv"), f"{rng.choice(('', 'g2'))}oc{2 * n}{image('ikspd')}"),
        **dict.fromkeys(("binary", "prelu", "reduction", "dynamic_quantize"), text(shape, narrow)),
    }.get(driver, text(shape))


def check(text):
    """The problem, if the text is one; it must then survive being written and read."""
    try:
        problem = parse(text)
    except InputError:
        return None
    again = parse(problem.text)
    assert (again, again.text) == (problem, problem.text), text
    assert parse(problem.key).text == problem.key, text
    return problem


def test_text_and_key_parse_back():
    rng = random.Random(1)
    problems = [check(random_text(rng)) for _ in range(4000)]
    counts = Counter(problem.driver for problem in problems if problem)
    assert min(counts[driver] for driver in BUILT_IN) >= 20


def test_damaged_text_is_a_problem_or_an_input_error():
    rng, accepted = random.Random(2), 0
    for _ in range(6000):
        text = random_text(rng)
        start = rng.randrange(len(text))
        damage = rng.choice(("", "", "0", "-", ":", "+", "x", ".", "e9", "9" * 30, "é", "\\", "_"))
        accepted += bool(check(text[:start] + damage + text[start + rng.randint(0, 2) :]))
    assert 100 < accepted < 5000
