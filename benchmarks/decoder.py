"""A Llama-shaped decoder with int4 weights, generating from C, against llama.cpp's Q4_0.

    python benchmarks/decoder.py 1b --prepare --llama-cpp SOURCE BUILD
    python benchmarks/decoder.py 1b
    python benchmarks/decoder.py smol --perplexity TEXT

`1b` is Llama 3.2 1B's shape with random weights, and `smol` is SmolLM2-135M-Instruct. Preparing
needs `torch`, `transformers`, and llama.cpp built for this host with shared libraries. Its Q4_0
keeps the output layer at 6 or 8 bits, so `--pure` takes a file that has 4 bits there too, as ours.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.targets import host
from tilewright.tuner.measure import probe

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
ONE_B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
PROMPT, CAPACITY = 512, 2048
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
}


def pretrained(name: str, layers: int) -> Any:
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    if name == "smol":
        return transformers.LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**ONE_B, num_hidden_layers=layers)
    with no_init_weights():
        llama = transformers.AutoModelForCausalLM.from_config(config).eval()
    llama.tie_weights()
    for weight in llama.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.02)
    return llama


def exported(llama: Any) -> Any:
    """With its keys and values as inputs and outputs."""
    import torch
    from transformers import DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.llama = llama

        def forward(self, input_ids: Any, past: Any) -> dict[str, Any]:
            cache = DynamicCache(past)
            logits = self.llama(input_ids, past_key_values=cache).logits
            return {"logits": logits, "present": [(x.keys, x.values) for x in cache.layers]}

    c, free = llama.config, torch.export.Dim.DYNAMIC
    shape = (1, c.num_key_value_heads, 5, c.head_dim)
    past = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(c.num_hidden_layers)]
    held = torch.export.Dim("past")
    shapes = ({1: free}, [({2: held}, {2: held})] * len(past))
    return torch.export.export(Step(), (torch.zeros(1, 3).long(), past), dynamic_shapes=shapes)


def write_gguf(llama: Any, path: Path) -> None:
    import gguf

    c, file = llama.config, gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(c.vocab_size)
    file.add_context_length(CAPACITY)
    file.add_embedding_length(c.hidden_size)
    file.add_feed_forward_length(c.intermediate_size)
    file.add_block_count(c.num_hidden_layers)
    file.add_head_count(c.num_attention_heads)
    file.add_head_count_kv(c.num_key_value_heads)
    file.add_layer_norm_rms_eps(c.rms_norm_eps)
    file.add_rope_freq_base(c.rope_parameters["rope_theta"])
    for name, weight in llama.named_parameters():
        values = weight.detach()
        if "q_proj" in name or "k_proj" in name:  # Its rotary pairs lie side by side.
            values = values.view(-1, 2, c.head_dim // 2, c.hidden_size).transpose(1, 2)
        values = values.reshape(weight.shape)
        ours = re.sub("|".join(GGUF_NAMES), lambda found: GGUF_NAMES[found[0]], name)
        file.add_tensor(ours, (values.half() if values.ndim > 1 else values).numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def run(*command: object) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done


def prepare_peer(llama: Any, folder: Path, source: Path, build: Path) -> None:
    sys.path.append(str(source / "gguf-py"))
    flags = f"-I{source}/include", f"-I{source}/ggml/include", "-O2", "-fopenmp", "-lllama"
    flags += (f"-L{build}/bin", f"-Wl,-rpath,{build.resolve()}/bin")
    run("cc", ROOT / "benchmarks/peers/llama_cpp.c", *flags, "-o", folder / "llama_cpp")
    write_gguf(llama, whole := folder / "f16.gguf")
    for pure in (0, 1):
        run(folder / "llama_cpp", "quantize", whole, folder / f"q4_0.{pure}.gguf", pure)
    whole.unlink()


def prepare(llama: Any, folder: Path) -> None:
    sizes, bundle = {"length": (1, PROMPT)}, folder.resolve() / "bundle"
    model = tw.model(exported(llama), sizes, "int4", cache=CAPACITY, last_token=True)
    tw.export(model, bundle, name="decoder")
    flags = f"-I{bundle}", f"-L{bundle}", f"-Wl,-rpath,{bundle}", "-ldecoder", "-O2"
    run("cc", ROOT / "examples/c/generate.c", *flags, "-o", folder / "generate")


def compare(folder: Path, pure: bool, rounds: int, tokens: int) -> None:
    """Each round is a prompt, and then so many tokens. llama.cpp runs with flash attention and
    without, and the faster counts."""
    file, weights = folder / f"q4_0.{pure:d}.gguf", folder / "bundle/decoder.weights"
    sides = [(folder / "generate", folder / "bundle")]
    sides += [(folder / "llama_cpp", "generate", file, flash) for flash in (0, 1)]
    ids, rates = np.random.default_rng(0).integers(1000, 30000, PROMPT), [[] for _ in sides]
    for _ in range(rounds):
        for side, found in zip(sides, rates, strict=True):
            said = run(*side, tokens + 1, *ids).stderr.decode()
            found.append([float(rate) for rate in re.findall(r"([0-9.]+) tokens/s", said)])
    for i, what in enumerate((f"a prompt of {PROMPT}", f"{tokens} tokens after it")):
        ours, *peers = (statistics.median(each[i] for each in found) for found in rates)
        print(f"{what}: {ours:.1f} tokens/s, llama.cpp {max(peers):.1f}: {ours / max(peers):.2f}x")
    print(f"files: {weights.stat().st_size >> 20} MiB, llama.cpp {file.stat().st_size >> 20} MiB")
    read = int((folder / "matrices").read_text()) * (1 / 2 + 2 / 32)
    peak = probe.bandwidth(host.resolve("host", None), int(read))
    print(f"weights read at {read * ours / 1e9:.1f} GB/s, of {peak / 1e9:.1f} for a plain read")


def perplexity(llama: Any, folder: Path, text: Path) -> None:
    import torch
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(SMOL)(text.read_text(), return_tensors="pt").input_ids
    ids = ids[:, :CAPACITY]
    model = tw.model(exported(llama), {"length": (1, PROMPT)}, "int4", cache=CAPACITY)
    ours = tw.compile(model)
    sides = {
        "f32": lambda: llama(ids).logits,
        "int4": lambda: torch.cat([ours(input_ids=x)["logits"] for x in ids.split(PROMPT, 1)], 1),
    }
    for name, pure in (("llama.cpp Q4_0", 0), ("llama.cpp Q4_0, pure", 1)):
        command = (
            folder / "llama_cpp",
            "logits",
            folder / f"q4_0.{pure}.gguf",
            0,
            0,
            *ids[0].tolist(),
        )
        sides[name] = lambda c=command: torch.tensor(np.frombuffer(run(*c).stdout, np.float32))
    for name, logits in sides.items():
        with torch.no_grad():
            loss = torch.nn.functional.cross_entropy(
                logits().view(len(ids[0]), -1)[:-1], ids[0, 1:]
            )
        print(f"{name}: perplexity {loss.exp():.3f} over {ids.numel()} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("1b", "smol"))
    parser.add_argument("--folder", type=Path, default=Path("build/decoders"))
    parser.add_argument("--layers", type=int, default=16, help="of the 1b shape")
    parser.add_argument("--prepare", action="store_true", help="export our bundle")
    parser.add_argument("--llama-cpp", type=Path, nargs=2, help="prepare the peer from these")
    parser.add_argument("--perplexity", type=Path, metavar="TEXT")
    parser.add_argument("--pure", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    given = parser.parse_args()
    folder = given.folder / (f"1b-{given.layers}" if given.model == "1b" else given.model)
    if not (given.prepare or given.llama_cpp or given.perplexity):
        compare(folder, given.pure, given.rounds, given.tokens)
        return
    folder.mkdir(parents=True, exist_ok=True)
    llama = pretrained(given.model, given.layers)
    (folder / "matrices").write_text(str(sum(x.numel() for x in llama.parameters() if x.ndim > 1)))
    if given.llama_cpp:
        prepare_peer(llama, folder, *given.llama_cpp)
    if given.prepare:
        prepare(llama, folder)
    if given.perplexity:
        perplexity(llama, folder, given.perplexity)


if __name__ == "__main__":
    main()
