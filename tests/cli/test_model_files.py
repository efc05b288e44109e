"""The commands, given a model's file."""

import numpy as np
import pytest

from support.records import add_trials
from tilewright import deploy

onnx = pytest.importorskip("onnx")

SIZE = "--size batch=1:2"


def test_from_a_file_to_a_bundle(run):
    text = '<opset_import: ["": 17]> net (float[batch, 8] "in:0") => (float[batch, 8] y)'
    model = onnx.parser.parse_model(text + '{ y = MatMul("in:0", w) }')
    model.graph.initializer.append(onnx.numpy_helper.from_array(2 * np.eye(8, dtype="f4"), "w"))
    onnx.save(model, "net.onnx")
    assert "--size batch=1:8" in run("list net.onnx", status=2).stderr
    assert "NAME=LOW:HIGH" in run("list --size batch=1:2:3 net.onnx", status=2).stderr
    [kernel] = run("list --json --size batch=2 net.onnx")
    add_trials("tuning.db", kernel["text"])
    assert run("query --json --size batch=2 net.onnx")[0]["kind"] == "exact"
    assert "batch=1:2" in run(f"list {SIZE} net.onnx").stdout
    run(f"export {SIZE} -o out net.onnx")
    assert (deploy.load("out").model()(**{"in:0": np.ones((2, 8), "f4")})["y"] == 2).all()
