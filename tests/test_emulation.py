"""The portable AVX-512 instructions, used on every x86 host so that a missing one shows on all."""

import numpy as np
import pytest

from support import assert_right, emulation, machine_or_skip

TYPES = ("f32", "bf16", "f16", "f8_e4m3", "f8_e5m2", "f4_e2m1", "s32", "s8", "u8", "s4")


@pytest.fixture(autouse=True)
def host_with_only_avx2(monkeypatch):
    machine_or_skip("avx2")
    monkeypatch.setattr(emulation, "is_native", lambda target: target == "avx2")


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_read_and_written(name):
    assert_right(f"reorder --sdt={name} --ddt=f32 96", "avx512_bf16")
    assert_right(f"reorder --sdt=f32 --ddt={name} 96", "avx512_bf16")


def test_every_finite_half_is_widened_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    text = f"reorder --sdt=f16 --ddt=f32 {values.size}"
    found = assert_right(text, "avx512", inputs={"src": values})
    np.testing.assert_array_equal(found, values.astype(np.float32))


@pytest.mark.parametrize(
    "target, text",
    [
        ("avx512", "matmul --dt=u8:s8:s8 8x64:64x32"),
        ("avx2_vnni", "matmul --dt=u8:s8:s8 8x64:64x32"),
        ("avx512_vnni", "matmul --dt=u8:s8:s8 8x64:64x32"),
        ("avx512_bf16", "matmul --dt=bf16 8x64:64x32"),
        ("avx512_bf16", "matmul --dt=bf16:s4:bf16 --attr-fpmath=bf16:true 8x64:64x32"),
        ("avx512", "eltwise --alg=gelu_erf 96"),
        ("avx512", "softmax 4x96"),
    ],
)
def test_products_and_functions(target, text):
    assert_right(text, target)
