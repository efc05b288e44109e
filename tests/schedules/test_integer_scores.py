import pytest

from support.kernels import assert_right, assert_right_at_sizes

BYTES = "sdpa --dt=s8:s8:f32:f32 --attr-scales=query:7+key:11"


@pytest.mark.parametrize(
    "text",
    [
        "--mask=causal_top_left 1x4x37x30:1x2x30x75:1x2x75x16",
        "--ktag=abdc --mask=buffer_2d 1x2x70x40:1x2x40x33:1x2x33x32",
    ],
)
def test_queries_and_keys_of_s8(text):
    assert_right(f"{BYTES} {text}")


def test_their_lengths_may_vary():
    assert_right_at_sizes(
        f"{BYTES} --ktag=abdc --size=n=40:90 1x2x{{n}}x32:1x2x32x{{n}}:1x2x{{n}}x16"
    )
