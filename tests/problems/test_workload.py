"""Command lines, workload files and batch files."""

from pathlib import Path

import pytest

from tilewright.problems import parse, read_workload
from tilewright.problems.errors import InputError

ROOT = Path(__file__).parents[2]
BENCHDNN = ROOT.parent / "shared" / "benchdnn"


def read(*arguments):
    return read_workload([str(argument) for argument in arguments])


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_options_are_state_and_commas_are_a_cross_product():
    line = "--dt=f32,bf16 --attr-post-ops=,relu 2x2:2x2 --dt= 3x3:3x3 --reset 4x4:4x4"
    assert read("--mode=P", "--matmul", *line.split()).problems == [
        parse(f"matmul {text}")
        for text in (
            *("2x2:2x2", "--attr-post-ops=relu 2x2:2x2"),
            *("--dt=bf16 2x2:2x2", "--dt=bf16 --attr-post-ops=relu 2x2:2x2"),
            *("3x3:3x3", "--attr-post-ops=relu 3x3:3x3", "4x4:4x4"),
        )
    ]


def test_repeats_add_up_as_weights():
    workload = read("matmul --bia_mask=1,2 2x2:2x2 2x2:2x2nagain --wtag=ba 2x2:2x2")
    assert [entry.weight for entry in workload.entries] == [2, 1]
    assert [entry.weight for entry in workload.by_key()] == [3]


def test_match_selects_by_name():
    (problem,) = read("eltwise", "--match=keep", '4n"keep:1"', "5_ndrop").problems
    assert (problem.src.shape, problem.name) == ((4,), "keep:1")


@pytest.mark.parametrize(
    "text",
    [
        "matmul --dt=bf16 2x3:3x4\neltwise 8\n",
        "\ufeffmatmul --dt=bf16 2x3:3x4\r\neltwise 8",
        "\n\n  MATMUL\t--dt=bf16\t2x3:3x4  # from onednn_verbose, by hand\n \n--Eltwise 8\r",
        "# two layers\nmatmul --dt= \\\n  bf16\n2x3:\\\n3x4\neltwise\u00a08\n",
    ],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, text):
    problems = read(write(tmp_path / "work.txt", text)).problems
    assert problems == [parse("matmul --dt=bf16 2x3:3x4"), parse("eltwise 8")]


def test_batch_files_resolve_from_their_includer_and_leak_state(tmp_path):
    write(tmp_path / "a b" / "shapes", "4 --dt=bf16")
    outer = write(tmp_path / "a b" / "test", "--alg=tanh --batch=shapes")
    assert read("eltwise", f"--batch={outer}", "5").problems == [
        parse("eltwise --alg=tanh 4"),
        parse("eltwise --alg=tanh --dt=bf16 5"),
    ]


def test_what_is_unsupported_or_conflicts_in_a_list_is_skipped(tmp_path):
    path = write(tmp_path / "work.txt", "zeropad 4x5\nsoftmax --axis=1,2 4x5\n")
    workload = read(path)
    assert workload.problems == [parse("softmax 4x5")]
    assert [(each.text, each.where, each.rejected) for each in workload.skipped] == [
        ("zeropad 4x5", f"{path}:1", False),
        ("softmax --axis=2 4x5", f"{path}:2", True),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("eltwise 4\nsoftmax --axis=2 4x5", "work.txt:2: softmax '4x5': --axis=2"),
        ("eltwise 4\neltwise --dt=f32,f33 4", "work.txt:2: eltwise '4': --dt=f33"),
        ("eltwise 4\n\nmatmull 2x2:2x2", "work.txt:3: 'matmull' is not a driver"),
        ("eltwise 4 --dt=bf16\neltwise 5", "work.txt:1: --dt=bf16 has no problem after it"),
        ("2x3:3x4", "work.txt:1: '2x3:3x4' is not a driver"),
        ("softmax --axis=2,3 4x5", "--axis=2 is outside"),
        ("eltwise --batch=absent", "work.txt:1: cannot read"),
        ("eltwise --batch=work.txt", "include each other"),
        ("eltwise --match=( 4", "not a regular expression"),
        ("# nothing\n", "there is no problem"),
        ("\x00\x01\x02", "is not a driver"),
    ],
)
def test_mistakes_name_the_file_and_line(tmp_path, text, words):
    with pytest.raises(InputError) as raised:
        read(write(tmp_path / "work.txt", text))
    assert words in str(raised.value)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match="or one of the drivers matmul"):
        read("matmull", "2x2:2x2")
    with pytest.raises(InputError, match="Is a directory"):
        read(tmp_path)


def test_batch_files_nest_32_deep(tmp_path):
    for level in range(32):
        write(tmp_path / str(level), f"--batch={level + 1}")
    write(tmp_path / "32", "4")
    assert len(read("eltwise", f"--batch={tmp_path}/1").problems) == 1
    with pytest.raises(InputError, match="more than 32 deep"):
        read("eltwise", f"--batch={tmp_path}/0")


def test_a_huge_expansion_is_refused_before_it_is_made():
    numbers = ",".join(map(str, range(1001)))
    with pytest.raises(InputError, match="more than 1,000,000 problems"):
        read("eltwise", f"--alpha={numbers}", f"--beta={numbers}", "4")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "benchmarks" / "workloads").iterdir()), ids=lambda path: path.name
)
def test_the_benchmark_workloads_read_whole(path):
    workload = read(path)
    assert workload.entries
    assert not workload.skipped


@pytest.mark.skipif(not BENCHDNN.is_dir(), reason="oneDNN's test inputs are not beside the project")
@pytest.mark.parametrize(
    "driver", sorted(path.name for path in BENCHDNN.glob("*") if path.is_dir()) or ["none"]
)
def test_onednns_own_inputs_parse(driver):
    for path in sorted((BENCHDNN / driver).iterdir()):
        if not path.name.startswith(("test_", "shapes_")):
            continue  # The rest are included by these.
        if path.name == "shapes_lstmp_small":
            continue  # It needs the options of the files that include it.
        workload = read(driver, f"--batch={path}")
        for skipped in workload.skipped:
            assert skipped.rejected or "a run-time M" in skipped.reason, skipped
        assert workload.entries
        for problem in workload.problems[::37]:
            assert parse(problem.text) == problem
