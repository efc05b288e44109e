"""The VEX-encoded vpdpbusd. A host without it runs a portable definition in its place."""

import re

import pytest

from support import assert_right, assert_sampled_configs_right
from support.code_hashes import machine_of
from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config

PROBLEMS = [
    "matmul --dt=u8:s8:s32 37x131:131x45",
    "matmul --dt=s8:u8:f32 --attr-zero-points=src:common:3 --weights=variable 19x70:70x33",
    "conv --dt=s8:s8:u8 --attr-post-ops=relu mb1ic18oc21ih9kh3ph1",
]


@pytest.mark.parametrize("text", PROBLEMS)
def test_results(text):
    assert_right(text, "avx2_vnni")
    assert_sampled_configs_right(text, 1, "avx2_vnni")


def test_the_code_has_the_vex_form_and_nothing_of_avx512():
    problem, machine = parse("matmul --dt=u8:s8:s32 192x1024:1024x384"), machine_of("avx2_vnni")
    assembly = compiler.schedule(problem, machine, default_config(problem, machine)).assembly()
    found = re.findall(r".*\bvpdpbusd\t.*", assembly)
    assert len(found) >= 12 and all(re.search(r"\{vex\}\s+vpdpbusd.*%ymm", line) for line in found)
    assert not re.search(r"%zmm|%k\d|%[xy]mm(1[6-9]|[23]\d)", assembly)
