"""Checking a large problem in pieces: the same bounds and the same errors, in little memory."""

import tracemalloc

import numpy as np
import pytest

from support import training_cases
from support.cuda_cases import CASES
from tilewright.kernels.reference import examples, expected
from tilewright.kernels.reference.pieces import pieces
from tilewright.problems import parse
from tilewright.tuner.check import buffers
from tilewright.tuner.check import case as check
from tilewright.tuner.check.case import Case
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.check.inputs import random_inputs

WINDOWS = [
    "conv mb1ic2oc2ih90iw5kh3kw2sh2ph1",
    "conv mb1ic1oc1iw200kw3sw5dw3pw20",
    "conv --attr-post-ops=add:f32:per_tensor+sum mb1ic1oc1iw99ow49kw2sw2pw0",
    "deconv mb1ic1oc1iw70kw4sw3dw1pw2",
    "deconv mb1ic1oc1iw70kw1sw3",
    "pool --alg=avg_np mb1ic1iw101kw4sw3pw2",
    "pool --alg=max mb1ic1iw100kw3dw2sw2pw1",
    "lrn --alg=WITHIN mb1ic1iw90ls5",
    "lrn mb1ic90ls5",
    "resampling --alg=linear mb1ic1iw60ow150",
    "resampling --alg=nearest mb1ic1iw90ow60",
    "resampling --alg=linear mb2ic3iw1ow50",
]
TEXTS = [
    *WINDOWS,
    *(text.replace(" ", " --dir=BWD_D ", 1) for text in WINDOWS if "attr" not in text),
    *(text for cases in CASES.values() for text, _ in cases),
    *training_cases.LAYERS,
    *training_cases.OTHERS,
    *training_cases.GROUPED,
    *training_cases.STAGED,
    *training_cases.RECURRENT,
    *training_cases.ATTENTION,
    "conv --alg=wino mb1ic2oc2ih150iw4kh3kw3ph1pw1",
    "conv --attr-post-ops=dw:k3s2p1+add:f32:per_tensor mb4ic3oc4ih9kh1",
    "gnorm --dir=BWD_DW --flags=CH g1mb3ic8ih5",
    "gnorm --dir=FWD_I --flags=CH g4mb1ic24ih5",
    "bnorm --dir=FWD_I --flags=GCH mb3ic1ih9",
    "reorder --sdt=f32 --ddt=s8 --oflag=s8s8_comp:1 12x20",
    "sum --sdt=f32:bf16 --scales=2:3 9x11",
    "brgemm --bs=3 --bia-dt=f32 20x8:8x24",
    *(
        text.replace(" ", f" --dir={direction} ", 1)
        for direction in ("FWD_D", "BWD_D")
        for text in (
            "softmax 1x900",
            "softmax --alg=logsoftmax --axis=0 900x2",
            "lnorm --flags=C 2x900",
            "gnorm --flags=C g1mb1ic6ih12",
            "gnorm --flags=C g2mb1ic4ih20",
            "bnorm --flags=C mb5ic1ih12",
        )
    ),
    "softmax --attr-dropout=0.5:1 1x900",
    "matmul --encoding=csr+0.9:: 20x30:30x40",
    "matmul --encoding=:coo+0.9: 20x30:30x40",
]


def size_of(problem):
    return sum(spec.span for spec in (*problem.inputs.values(), *problem.outputs.values()))


@pytest.mark.parametrize("text", [text for text in TEXTS if size_of(parse(text)) < 150_000])
def test_pieces_have_the_bounds_of_the_whole(text):
    problem = parse(text)
    inputs = random_inputs(problem)
    whole = expected(problem, inputs)
    covered = {name: np.zeros(spec.shape, bool) for name, spec in problem.outputs.items()}
    sampled = problem.driver in ("rnn", "backward.sdpa")  # Their errors come from random runs.
    for piece in pieces(problem, size_of(problem) // 8):
        for name, bounds in piece.reference(lambda name, box: inputs[name][box]):
            covered[name][box := piece.box(name)] = True
            for part in ("value",) if sampled else ("value", "low", "high"):
                wanted = np.broadcast_to(getattr(whole[name], part), covered[name].shape)
                np.testing.assert_allclose(getattr(bounds, part), wanted[box], 1e-9, 1e-11)
    assert all(each.all() for each in covered.values())


@pytest.fixture
def small_limits(monkeypatch):
    def shrink(elements):
        monkeypatch.setattr(check, "_PIECE_ELEMENTS", elements)
        monkeypatch.setattr(check, "_KEPT_BYTES", 0)
        monkeypatch.setattr(buffers, "_BLOCK", elements // 4)

    return shrink


@pytest.mark.parametrize(
    "text",
    [
        "eltwise --alg=square --inplace=true 37x41",
        "matmul --dt=bf16 --attr-post-ops=sum --strides=::50x1 37x8:8x41",
        "reorder --sdt=s4 --ddt=u8 --dtag=aB8b 37x41",
        "reorder --sdt=f32 --ddt=s4 --dtag=ba 37x41",
    ],
)
def test_a_wrong_element_is_found_in_any_piece(text, small_limits):
    small_limits(400)
    case = Case(problem := parse(text), guarded=True)
    dst, inputs = case.buffers["dst"], {n: case.buffers[n].read().copy() for n in problem.inputs}
    right = expected(problem, inputs)["dst"].value
    right = np.rint(right).clip(*dst.spec.type.limits) if dst.spec.type.is_integer else right
    assert case.check(lambda: dst.write(right.astype(dst.spec.dtype))) < 0.01
    for row, column in ((0, 0), (20, 17), (36, 40)):
        wrong = right.copy()
        wrong[row, column] += -1 if wrong[row, column] > 0 else 1
        with pytest.raises(WrongResultError, match=rf"dst\[{row}, {column}\]"):
            case.check(lambda wrong=wrong: dst.write(wrong.astype(dst.spec.dtype)))


@pytest.mark.parametrize(
    "text",
    [
        "conv --dir=FWD_I g8mb1ic8oc8ih200iw150kh3kw3ph1pw1",
        "conv --dt=u8:s8:u8 mb1ic16oc16ih240kh1",
        "conv --dir=BWD_WB mb1ic512oc512ih8kh1",
        "matmul --dt=bf16:u4:bf16 --attr-fpmath=bf16:true 1x1024:1024x2048",
        "matmul --attr-post-ops=sum 600x4:4x600",
        "eltwise --alg=relu 500x500",
        "reorder --sdt=s8 --ddt=s8 --dtag=aBx16b 4x30x100x100",
        "lnorm --dir=BWD_DW --flags=CH 500x400",
        "pool --dir=FWD_I mb1ic1ih600kh2sh2",
        "softmax 1x250000",
        "softmax --dir=BWD_D 1x250000",
        "bnorm --dir=FWD_D --flags=CH mb4ic1ih250",
        "lnorm --dir=BWD_DW --flags=CH 1x200000",
        "sdpa 8x8x1x32:8x8x32x128:8x8x128x32",
    ],
)
def test_a_check_takes_at_most_three_times_the_tensors(text, small_limits):
    small_limits(1 << 15)
    problem = parse(text)
    size = sum(spec.nbytes for spec in {**problem.inputs, **problem.outputs}.values())
    examples(problem, 0)  # It imports the primitive.
    tracemalloc.start()
    try:
        with pytest.raises(WrongResultError):
            Case(problem).check(lambda: None)
        assert size + tracemalloc.get_traced_memory()[1] <= 3 * size  # Buffers are not traced.
    finally:
        tracemalloc.stop()
