"""A decoder whose past keys and values are state, against the module with no cache at all."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support import machine_or_skip
from tilewright import deploy

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
WORDS, CAPACITY, LONGEST = 50, 9, 3
SIZES = {"batch": (1, 2), "length": (1, LONGEST)}


class Llama(nn.Module):
    """One layer, of four heads that share two of keys and values."""

    def __init__(self, window=None, positions=None):
        super().__init__()
        self.table, self.norm = nn.Embedding(WORDS, 32), nn.LayerNorm(32)
        self.q, self.k, self.v, self.head = (nn.Linear(32, n, False) for n in (32, 16, 16, WORDS))
        self.window, self.places = window, positions and nn.Embedding(positions, 32)
        self.register_buffer("frequencies", torch.rand(4).repeat(2))

    def forward(self, input_ids, attention_mask, position_ids, key, value):
        x, (batch, length), past = self.table(input_ids), input_ids.shape, key.shape[2]
        x = x + self.places(position_ids) if self.places else x
        q, k, v = (
            p(x).view(batch, length, -1, 8).transpose(1, 2) for p in (self.q, self.k, self.v)
        )
        angles = position_ids[:, None, :, None] * self.frequencies
        q, k = (
            t * angles.cos() + torch.cat([-t[..., 4:], t[..., :4]], -1) * angles.sin()
            for t in (q, k)
        )
        key, value = torch.cat([key, k], 2), torch.cat([value, v], 2)
        at, keys = torch.arange(past, past + length)[:, None], torch.arange(past + length)
        seen = (keys <= at) & attention_mask.bool()[:, None, None]
        seen = seen & (keys > at - self.window) if self.window else seen
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (key, value))
        y = F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
        return {"logits": self.head(self.norm(x + y)), "new_key": key, "new_value": value}

    def inputs(self, ids, past=0):
        batch, length = ids.shape
        mask, cache = torch.ones(batch, past + length).long(), torch.zeros(2, batch, 2, past, 8)
        return ids, mask, torch.arange(length).repeat(batch, 1), *(each.clone() for each in cache)

    @torch.no_grad()
    def logits(self, ids):
        return self(*self.inputs(torch.as_tensor(ids)))["logits"].numpy()


def exported(**options):
    torch.manual_seed(0)
    module, free = Llama(**options).eval(), torch.export.Dim.DYNAMIC
    shapes = [{0: free, 1: free}] * 3 + [{0: free, 2: free}] * 2
    example = module.inputs(torch.zeros(2, 3).long(), 5)
    return module, torch.export.export(module, example, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def llama():
    return exported()


def assert_follows(module, contexts, last_only=False):
    """The contexts take turns, on texts of their own, until they are full."""
    texts = [np.random.default_rng(i).integers(WORDS, size=(1 + i, CAPACITY)) for i in (0, 1)]
    for start, end in ((0, 3), (3, 4), (4, 6), (6, 7), (7, 9)):
        for context, ids in zip(contexts, texts, strict=True):
            (found,) = context(input_ids=ids[:, start:end].copy()).values()
            expected = module.logits(ids)[:, end - 1 if last_only else start : end]
            np.testing.assert_allclose(found, expected, atol=2e-5, strict=True)


def assert_is_guarded(module, context):
    """It is full."""
    ids = np.array([[1, 2, 3]])
    with pytest.raises(tw.InputError, match="full: it holds 9 of 9 tokens, and this call adds 3"):
        context(input_ids=ids)
    context.reset()
    context(input_ids=ids[:, :2])
    with pytest.raises(tw.InputError, match="a batch of 1, and this call has 2"):
        context(input_ids=ids.repeat(2, 0))
    with pytest.raises(tw.InputError, match="holds 50"):
        context(input_ids=np.array([[WORDS]]))
    found = context(input_ids=ids[:, 2:])["logits"]
    np.testing.assert_allclose(found, module.logits(ids)[:, 2:], atol=2e-5)


def test_contexts_keep_their_own_caches_in_python_and_in_c(llama, tmp_path):
    module, program = llama
    model = tw.model(program, SIZES, cache=CAPACITY, last_token=True)
    assert (list(model.inputs), list(model.outputs)) == (["input_ids"], ["logits"])
    kernels = list(model.network.kernels)
    assert [k.mask for k in kernels if k.driver == "sdpa"] == ["causal_bottom_right"]
    assert all("past" not in str(k.outputs["dst"].shape) for k in kernels)
    assert "length" not in kernels[-1].ranges
    tw.export(model, tmp_path / "bundle", name="decoder")
    for first in (tw.compile(model), deploy.load(tmp_path / "bundle").model()):
        assert_follows(module, (first, first.context()), last_only=True)
        assert_is_guarded(module, first)

    source, folder = Path(__file__).parents[2] / "examples/c/generate.c", tmp_path / "bundle"
    flags = f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-ldecoder", "-Wall", "-Werror"
    subprocess.run(["cc", source, *flags, "-o", tmp_path / "generate"], check=True)
    fits, overflows = (
        subprocess.run([tmp_path / "generate", folder, n, "4", "7"], capture_output=True, text=True)
        for n in ("8", "9")
    )
    ids = [4, 7]
    while len(ids) < 10:
        ids.append(int(module.logits([ids])[0, -1].argmax()))
    assert list(map(int, fits.stdout.split())) == ids[2:]
    assert overflows.returncode == 1
    assert "the cache is full" in overflows.stderr


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_with_a_sliding_window(tmp_path):
    pytest.importorskip("onnx")
    module, path = Llama(window=3).eval(), tmp_path / "model.onnx"
    axes = {key: {0: "batch_size", 1: "sequence_length"} for key in ("input_ids", "position_ids")}
    axes["attention_mask"] = {0: "batch_size", 1: "past_sequence_length + 1"}
    pasts = [f"past_key_values.0.{kind}" for kind in ("key", "value")]
    axes |= {key: {0: "batch_size", 2: "past_sequence_length"} for key in pasts}
    names = ["input_ids", "attention_mask", "position_ids", *pasts]
    example = module.inputs(torch.zeros(2, 3).long(), 5)
    torch.onnx.export(module, example, path, input_names=names, dynamic_axes=axes, dynamo=False)
    first = tw.compile(tw.model(path, SIZES, cache=CAPACITY))
    assert_follows(module, (first, first.context()))


def test_what_cannot_have_a_cache_is_refused(llama):
    with pytest.raises(tw.InputError, match="more tokens than a cache of 2"):
        tw.model(llama[1], SIZES, cache=2)
    with pytest.raises(tw.InputError, match="needs past keys and values"):
        tw.model(torch.export.export(nn.ReLU(), (torch.ones(2),)), cache=8)
    with pytest.raises(tw.InputError, match="8 positions, too few for a cache of 9"):
        tw.model(exported(positions=8)[1], SIZES, cache=CAPACITY)


@pytest.mark.gpu
def test_on_a_gpu(llama):
    machine_or_skip("cuda")
    module, program = llama
    chat = tw.compile(tw.model(program, SIZES, cache=CAPACITY), target="cuda")
    ids = torch.randint(WORDS, (2, CAPACITY))
    for start, end in ((0, 3), (3, 4), (4, 6), (6, 9)):
        found = torch.as_tensor(chat(input_ids=ids[:, start:end].cuda())["logits"]).cpu()
        np.testing.assert_allclose(found, module.logits(ids)[:, start:end], atol=2e-5)
