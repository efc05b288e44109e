"""Importing what `torch.export` makes, in memory and from a `.pt2` file."""

import zipfile

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.RMSNorm(32)
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))
        self.register_buffer("frequencies", torch.rand(8))

    def forward(self, ids, seen):
        x, (batch, length) = self.norm(self.table(ids)), ids.shape
        angles = ((seen.cumsum(1) - 1).clamp(0)[:, None, :, None] * self.frequencies).repeat(
            1, 1, 1, 2
        )
        q, k, v = (
            p(x).view(batch, length, 2, 16).transpose(1, 2) for p in (self.q, self.k, self.v)
        )
        q, k = (
            t * angles.cos() + torch.cat([-t[..., 8:], t[..., :8]], -1) * angles.sin()
            for t in (q, k)
        )
        mask = torch.ones(length, length, dtype=torch.bool).tril() & seen[:, None, None]
        states = F.scaled_dot_product_attention(q, k, v, mask)
        return {"states": states, "more": (states[:, 0, -1].argmax(-1), ids > 9)}


def example(batch, length):
    return {"ids": torch.randint(50, (batch, length)), "seen": torch.rand(batch, length) < 0.7}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Decoder().eval(), tmp_path_factory.mktemp("exported") / "decoder.pt2"
    dims = {1: torch.export.Dim("tokens", max=8)}
    program = torch.export.export(module, (), example(2, 5), dynamic_shapes=(dims, dims))
    torch.export.save(program, path)
    return module, program, path


def test_a_file_gives_the_modules_outputs_and_nothing_is_unpickled(decoder, monkeypatch):
    module, _, path = decoder
    monkeypatch.setattr(torch, "load", None)
    model = tw.model(path, sizes={"length": 4})
    assert [k.driver for k in model.network.kernels].count("matmul") == 1
    compiled = tw.compile(model)
    with torch.no_grad():
        expected = module(**(given := example(2, 4)))
    flat = {"states": expected["states"]} | {f"more.{i}": expected["more"][i] for i in (0, 1)}
    torch.testing.assert_close(compiled(**given), flat)
    with pytest.raises(tw.InputError, match="ids holds 50"):
        compiled(**given | {"ids": torch.full((2, 4), 50)})


def test_a_program_keeps_its_own_names_and_ranges(decoder):
    assert str(*tw.model(decoder[1]).network.ranges.values()) == "tokens=1:8"
    with pytest.raises(tw.InputError, match="'tokens' was exported for 0 to 8"):
        tw.model(decoder[1], sizes={"ids.1": (1, 9)})


def test_a_damaged_file_is_refused(decoder, tmp_path):
    whole, path = decoder[2].read_bytes(), tmp_path / "cut.pt2"
    for length in (0, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(tw.InputError, match=r"cut\.pt2: it is cut short"):
            tw.model(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("other/file", "")
    with pytest.raises(tw.InputError, match=r"not from torch\.export\.save"):
        tw.model(path)


def test_all_that_is_lacking_is_named_at_once():
    class Odd(nn.Module):
        def forward(self, x):
            return x.atan().relu().sort()[0] + x.add_(1)

    causes = r"(?s)a write to an input.*'x'.*atan.default: at 'atan'.*sort"
    with pytest.raises(tw.UnsupportedError, match=causes):
        tw.model(torch.export.export(Odd(), (torch.ones(3),)))
