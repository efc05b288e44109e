"""A grouped matmul whose rows are known only at run time, as a mixture of experts has them."""

import pytest

from support.kernels import assert_right_at_sizes
from tilewright.problems import parse

EXPERTS = "matmul --size=m=0:150 --grouped=0:4:3+0+1+4 {} {{m}}x64:4x64x72"


def test_the_groups_keep_their_proportions():
    assert parse(EXPERTS.format("")).at({"m": 17}).sizes == (6, 0, 2, 9)


def test_it_is_right_on_a_cpu():
    assert_right_at_sizes(EXPERTS.format("--bia-dt=f32"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        "--dt=bf16 --wtag=acb --bia-dt=f32",
        "--dt=bf16:s8:bf16 --attr-fpmath=bf16:true --attr-scales=wei:per_oc",
        "--dt=f32",
    ],
)
def test_it_is_right_on_a_gpu(options):
    assert_right_at_sizes(EXPERTS.format(options), target="cuda")
