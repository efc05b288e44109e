"""Layouts and 4-bit types on their way into a kernel's memory and back."""

import ml_dtypes
import numpy as np
import pytest

from tilewright.problems import parse
from tilewright.problems.errors import InputError
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.signature import signature
from tilewright.tuner.check.buffers import GuardedBuffer
from tilewright.tuner.check.inputs import random_input

INT4 = "matmul --dt=f32:s4:f32 --attr-fpmath=strict:true"


def argument(text, name):
    fields = signature(parse(text))
    return Argument(**next(each for each in fields if each["name"] == name))


def stored(text, name):
    """Random values, and the bytes that the tuner gives a kernel for them."""
    problem = parse(text)
    values, buffer = random_input(problem, name), GuardedBuffer(problem.inputs[name], 0, False)
    buffer.write(values)
    return values, buffer.data


@pytest.mark.parametrize("shapes", ["2x6:6x4", "2x3:3x5", "--wtag=ba 2x6:6x3", "1x1:1x1"])
def test_four_bit_values_come_a_byte_each_or_in_nibbles(shapes):
    values, nibbles = stored(f"{INT4} {shapes}", "wei")
    wei = argument(f"{INT4} {shapes}", "wei")
    for given in (values, values.astype(np.int8), np.asfortranarray(values), nibbles):
        np.testing.assert_array_equal(wei.memory(given)[0].ravel(), nibbles)
    back = np.empty(values.shape, np.int8)
    wei.decode(nibbles, back)
    np.testing.assert_array_equal(back, values.astype(np.int8))


def test_nibbles_may_keep_their_rows_but_not_other_shapes():
    wei = argument(f"{INT4} 2x6:6x4", "wei")
    assert wei.memory(np.zeros((6, 2), np.uint8))[1] is None
    with pytest.raises(InputError, match=r"expected int4, or uint8 nibbles of \(6, 2\)"):
        wei.memory(np.zeros((3, 4), np.uint8))
    with pytest.raises(InputError, match="outside -8 to 7"):
        wei.memory(np.full((6, 4), 8, np.int8))


def test_a_blocked_tensor_is_its_physical_array():
    text = "eltwise --alg=relu --tag=aBcd8b 2x11x3x3"
    _, data = stored(text, "src")
    physical = data.view(np.float32).reshape(parse(text).inputs["src"].storage_shape)
    assert argument(text, "src").memory(physical)[0] is physical
    with pytest.raises(InputError, match=r"expected \(2, 2, 3, 3, 8\)"):
        argument(text, "src").memory(np.zeros((2, 11, 3, 3), np.float32))


def test_a_new_output_has_zeros_in_the_padding_of_its_blocks():
    dst = argument("eltwise --alg=relu --tag=aBcd8b 2x11x3x3", "dst")
    dst.empty().fill(1)
    assert not dst.empty()[:, 1, :, :, 3:].any()


def test_matching_strides_are_used_in_place_and_others_converted():
    src = argument("matmul --strides=10x1:: 4x6:6x2", "src")
    wide = np.arange(41, dtype=np.float32)[1:].reshape(4, 10)
    assert np.shares_memory(src.memory(wide[:, :6])[0], wide)
    converted, _ = src.memory(wide[::-1, :6])
    assert converted.strides == (40, 4)
    np.testing.assert_array_equal(converted, wide[::-1, :6])


def test_bf16_may_come_as_its_bits():
    src = argument("matmul --dt=bf16 2x2:2x2", "src")
    values = np.eye(2, dtype=ml_dtypes.bfloat16)
    np.testing.assert_array_equal(src.memory(values.view(np.uint16))[0], values)
    with pytest.raises(InputError, match="src has type float16; expected bfloat16"):
        src.memory(values.astype(np.float16))


@pytest.mark.parametrize("options", ["", "--stag=acb"])
def test_run_time_rows_give_the_layout_of_that_many(options):
    text = f"matmul {options} --runtime_dims_masks=2:0 3x{{}}x8:1x8x5"
    for name in ("src", "dst"):
        sized = argument(text.format(8), name).at({"rows": 13})
        wanted = argument(f"matmul {options} 3x13x8:1x8x5", name)
        assert (sized.shape, sized.strides) == (wanted.shape, wanted.strides)
    assert argument(text.format(8), "wei").at({"rows": 13}).shape == (1, 8, 5)
