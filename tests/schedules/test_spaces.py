"""Every space is legal by construction, whatever the machine."""

import random
from dataclasses import replace

import pytest

from support.random_matmul import random_matmul
from tilewright.problems import parse
from tilewright.schedules.registry import default_config, spaces_for
from tilewright.targets import host
from tilewright.targets.instructions import MMAS, TILE_REGISTERS
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS

LARGE = (
    "matmul --dt=bf16 4096x11008:11008x4096",
    "matmul --dt=u8:s8:f32 1x4096:4096x32000",
    "conv --dt=bf16 mb8ic64ih56oc64kh3ph1",
    "conv g96mb1ic96ih112oc96kh3sh2ph1",
    "sdpa --dt=bf16 1x32x1x128:1x8x128x4096:1x8x4096x128",
    "softmax 1024x1024",
    "pool mb1ic64ih112kh3sh2ph1",
)


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("threads", [1, 7, 96])
def test_defaults_samples_and_neighbours_are_legal(target, threads):
    rng = random.Random(f"{target} {threads}")
    machine = host.resolve(target, threads, runnable=False)
    machine = replace(machine, l1=rng.choice([32, 48, 64]) << 10, l2=rng.choice([1, 2, 8]) << 18)
    for text in (*LARGE, *(random_matmul(rng) for _ in range(4))):
        for space in spaces_for(parse(text), machine):
            sample = space.sample(rng)
            for c in (space.default(), sample, *space.neighbours(sample)[::5]):
                assert c in space, (text, c)
                assert 1 <= c.threads <= threads, (text, c)
                if space.name == "gemm":
                    dot = MMAS[c.dot]
                    if dot.has_tile_registers:
                        assert (c.rows // dot.m + 1) * c.vectors < TILE_REGISTERS + 2
                    else:
                        assert (c.rows + dot.k_groups) * c.vectors < machine.target.registers


def test_knobs_that_change_the_packing_are_marked():
    space, *_ = spaces_for(parse("matmul 64x64:64x64"), host.resolve())
    assert {name for name, knob in space.knobs.items() if knob.changes_packing} == {
        "dot",
        "vectors",
    }


@pytest.mark.parametrize(
    ("family", "types", "prefetches"),
    [(26, "bf16", True), (25, "bf16", False), (25, "bf16:s4:bf16 --attr-fpmath=bf16:true", True)],
)
def test_zen_4_prefetches_only_weights_that_it_decodes(family, types, prefetches):
    machine = Machine(f"AMD EPYC (family {family} model 2)", CPU_TARGETS["avx512_bf16"], 2)
    config = default_config(parse(f"matmul --dt={types} 1x4096:4096x4096"), machine)
    assert bool(config.prefetch) == prefetches
