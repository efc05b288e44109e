"""Whole models on a GPU, against the modules that they were exported from."""

import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright import deploy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
WORDS = 50


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(WORDS, 128)
        self.layer = torch.nn.TransformerEncoderLayer(128, 2, 256, 0, "gelu", batch_first=True)

    def forward(self, input_ids):
        return self.layer(self.table(input_ids))


@pytest.fixture(autouse=True)
def gpu():
    machine_or_skip("cuda")


@pytest.mark.parametrize(("quantize", "most"), [(None, 1e-5), ("int8", 0.01), ("int4", 0.06)])
def test_an_encoder_at_any_length(quantize, most, tmp_path):
    torch.manual_seed(0)
    module, shapes = Encoder().eval(), [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(module, (torch.zeros(2, 5).long(),), dynamic_shapes=shapes)
    tw.export(tw.model(program, {"length": (1, 40)}, quantize), tmp_path, targets="cuda")
    run = deploy.load(tmp_path).model()
    for length in (1, 40, 17):
        ids = torch.randint(WORDS, (2, length))
        wanted, found = module(ids).detach(), run(input_ids=ids)["output"]
        assert (torch.as_tensor(found) - wanted).norm() < most * wanted.norm()
