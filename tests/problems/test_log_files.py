"""Logs as tools save them: no line is lost without a word."""

import json

import pytest

from tilewright.problems import parse, read_workload
from tilewright.problems.errors import InputError


def relu(size, alpha="0", time="0.01"):
    return (
        "onednn_verbose,v1,primitive,exec,cpu,eltwise,jit,forward_inference,"
        f"data:f32::blocked:a::f0,,alg:eltwise_relu beta:0 alpha:{alpha},{size},{time}"
    )


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "run.log").write_text(text, encoding)
    return read_workload([str(path)])


def reports(workload):
    return [(each.where.rpartition(":")[2], each.reason) for each in workload.skipped]


WRAPPERS = {
    "buildkit": "#12 0.345 {}\n".format,
    "label": "conv #1: {}\n".format,
    "actions": "##[debug]{}\n".format,
    "compose": "\x1b[36mweb # 1 | \x1b[0m{}\x1b[0m\n".format,
    "grep": lambda line: line.replace("verbose", "\x1b[01;31m\x1b[Kverbose\x1b[m\x1b[K") + "\n",
    "docker": lambda line: json.dumps({"log": f"\x1b[0m{line}\n", "stream": "stdout"}) + "\n",
    "glued": "step 3{}loss 0.5, 12 samples\n".format,
    "one line": str,
    "progress bar": " 40%|####  |\r{}\r".format,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_what_surrounds_a_line_changes_nothing(tmp_path, wrapper):
    lines = relu(8), "tilewright_verbose,eltwise 9 # avx2 0.1 ms", relu(8, time="3")
    workload = read(tmp_path, "".join(map(WRAPPERS[wrapper], lines)))
    found = [(entry.problem, entry.weight) for entry in workload.entries]
    assert found == [(parse("eltwise 8"), 2), (parse("eltwise 9"), 1)]
    assert not workload.skipped


def test_a_workload_and_a_log_share_a_file(tmp_path):
    lines = ["eltwise --dt=f32, \\", "  bf16 7", relu(8), "9", "# " + relu(1), "Epoch 1", "10"]
    lines += ["sum of losses: 3", f"softmax 2x3 # {relu(2)}"]
    workload = read(tmp_path, "\n".join(lines))
    texts = "eltwise 7", "eltwise --dt=bf16 7", "eltwise 8", "eltwise 9", "eltwise --dt=bf16 9"
    assert workload.problems == [*map(parse, texts), parse("softmax 2x3")]
    assert not workload.skipped


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("matmul 2x3:4x5", "disagree on K"),
        ("matmull 2x3:3x4", "is not a driver"),
        ("matmul --dtt=bf16 2x3:3x4", "did you mean --dt?"),
        ("onednn_verbose,v1,primi", "cut short"),
        ("tilewright_verbose,matmul 2x3:3x4", "cut short"),
        (relu(128, alpha="0,5", time="27,1"), "mixed with other output"),
        ("tilewright_verbose,graph net # avx2 0.1 ms", "does not list this graph's kernels"),
        ("onednn_verbose,v1,ukernel,exec,cpu,transform,pack_B,undef,,,,4x8,0.1", "packs weights"),
    ],
)
def test_what_cannot_be_read_is_reported_with_its_line(tmp_path, line, cause):
    workload = read(tmp_path, f"{relu(8)}\nEpoch 1\n{line}\n")
    assert workload.problems == [parse("eltwise 8")]
    ((number, reason),) = reports(workload)
    assert number == "3"
    assert cause in reason


def test_partitions_are_reported_where_no_primitive_stands_for_them(tmp_path):
    workload = read(tmp_path, "onednn_verbose,v1,graph,exec,cpu,100,sdp,a;b,,,,,,0.1")
    assert reports(workload) == [("1", "a partition of oneDNN Graph does not list its primitives")]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("line", [relu(8), "eltwise 8"])
def test_a_file_in_another_encoding_is_refused_for_that(tmp_path, encoding, line):
    with pytest.raises(InputError, match=r"run\.log' is not UTF-8 text"):
        read(tmp_path, f"{line}\n# café\n", encoding)


def test_a_log_of_version_0_is_refused_for_that(tmp_path):
    line = "mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nChw8c,num:1,2x8x7x7,0.1"
    with pytest.raises(InputError, match=r"run\.log:1: .*MKL-DNN 0\.x"):
        read(tmp_path, line)


@pytest.mark.parametrize("text", ["", "Loading the model", "onednn_verbose,v1,info,cpu,nthr:2"])
def test_a_log_without_problems_points_to_explain(tmp_path, text):
    with pytest.raises(InputError, match=r"f32 Linear.*explain"):
        read(tmp_path, text)
