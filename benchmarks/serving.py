"""Time attention's forms for servers against plain ones, all untuned, on a CPU or a GPU.

    python benchmarks/serving.py [--target cuda]

A packed batch stands against the sum of kernels made for each of its lengths, and a paged or 8-bit
cache against a contiguous one of 16 bits. Each is checked first, and rounds alternate.
"""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context

import click
import numpy as np

from tilewright.problems import parse
from tilewright.runtime import module_cache
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.compiler import build
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure.device import device_for
from tilewright.tuner.measure.timing import Samples

PAGE = 16
CACHE = "--ktag=abdc --keys=lengths --mask=causal_bottom_right"


@dataclass(frozen=True)
class Call:
    """A problem's options and shapes, and those of its inputs that are not random."""

    text: str
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)


Comparison = tuple[str, Call, list[Call]]


def shapes(heads: Sequence[int], batch: int, queries: int, pool: int, keys: int) -> str:
    h, kv, d = heads
    return f"{batch}x{h}x{queries}x{d}:{pool}x{kv}x{d}x{keys}:{pool}x{kv}x{keys}x{d}"


def packed(name: str, options: str, heads: Sequence[int], lengths: Sequence[int]) -> Comparison:
    def call(tokens: int, more: str = "") -> str:
        tags = "--qtag=acbd --ktag=adbc --vtag=acbd --dtag=acbd"
        return f"{options} {tags} {more} {shapes(heads, 1, tokens, 1, tokens)}"

    offsets = dict.fromkeys(("query_offsets", "key_offsets"), np.cumsum([0, *lengths]).tolist())
    whole = Call(call(sum(lengths), f"--packed={len(lengths)} --keys=packed"), offsets)
    return f"packed {name}", whole, [Call(call(n)) for n in lengths]


def cached(name: str, type: str, heads: Sequence[int], *sizes: int) -> Iterator[Comparison]:
    batch, queries, keys = sizes
    lengths = {"key_length": [keys - 37 * (i % 5) for i in range(batch)]}
    whole, width = shapes(heads, batch, queries, batch, keys), keys // PAGE
    pages = f"--pages={width} {shapes(heads, batch, queries, batch * width, PAGE)}"
    table = {"block_table": np.random.default_rng(0).permutation(batch * width).reshape(batch, -1)}
    plain = [Call(f"--dt={type} {CACHE} {whole}", lengths)]
    yield f"paged {name}", Call(f"--dt={type} {CACHE} {pages}", lengths | table), plain
    yield f"append {name}", Call(f"--append=true {plain[0].text}", lengths), plain
    for stored in ("s8", "f8_e4m3"):
        options = f"--dt={type}:{stored}:{stored}:{type} --attr-scales=key:11+value:7"
        yield f"{stored} {name}", Call(f"{options} {CACHE} {whole}", lengths), plain


def mixed(heads: Sequence[int], calls: Sequence[tuple[int, int]]) -> Comparison:
    """Prompts and single tokens in one batch over a cache: each call has its queries and keys."""
    options, (queries, keys) = "--dt=bf16 --qtag=acbd --dtag=acbd", zip(*calls, strict=True)
    text = f"{CACHE} --packed={len(calls)} {shapes(heads, 1, sum(queries), len(calls), max(keys))}"
    inputs = {"query_offsets": np.cumsum([0, *queries]).tolist(), "key_length": keys}
    alone = f"{options} --ktag=abdc --mask=causal_bottom_right"
    each = [Call(f"{alone} {shapes(heads, 1, q, 1, k)}") for q, k in calls]
    return "packed prompts and tokens", Call(f"{options} {text}", inputs), each


def comparisons(gpu: bool) -> Iterator[Comparison]:
    bert, llama, n = (12, 12, 64), (32, 8, 128), 4 if gpu else 1
    encoder = "--dt=bf16" if gpu else "--dt=f32"
    yield packed("sentences", encoder, bert, [17, 256, 93, 40, 197] * n)
    causal = "--dt=bf16 --mask=causal_top_left"
    yield packed("prompts", causal, llama, [n * length for length in (700, 130, 333)])
    yield mixed(llama, [(1, 1500 * n), (100 * n, 300 * n), *[(1, 2048 * n)] * 3])
    yield from cached("decode", "bf16", llama, 4 * n, 1, 4096)
    yield from cached("prefill", "bf16", llama, 1, 256 * n * n, 1024 * n)
    if not gpu:
        yield from cached("decode in f32", "f32", (9, 3, 64), 1, 1, 2048)


def built(target: str, text: str) -> CompiledModule:
    problem, machine = parse(f"sdpa {text}"), host.resolve(target, None)
    config = default_config(problem, machine)
    return module_cache.remembered(
        "object", problem, machine, config, lambda: build(problem, machine, config)
    )


@click.command()
@click.option("--target", default="host")
@click.option("--match", default="", help="Take only the rows that this expression finds.")
@click.option("--build-only", is_flag=True, help="Fill the cache, and time nothing.")
@click.option("--jobs", default=1, help="The processes that build.")
@click.option("--cold", is_flag=True, help="Empty the caches before each call, as on a GPU.")
@click.option("--rounds", default=15)
def main(target: str, match: str, build_only: bool, jobs: int, cold: bool, rounds: int) -> None:
    """A row has a form's time over that of the plain kernels, and then both times."""
    chosen = [each for each in comparisons("cuda" in target) if re.search(match, each[0])]
    if build_only:
        texts = {call.text for _, ours, theirs in chosen for call in (ours, *theirs)}
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            list(pool.map(partial(built, target), texts))
        return
    device = device_for(host.resolve(target, None))

    def samples(call: Call, checks: bool) -> Samples:
        case = Case(parse(f"sdpa {call.text}"), inputs=call.inputs)
        runner = device.load(device.link(built(target, call.text)), case)
        if checks:
            case.check(runner.run)
        return Samples(runner, cold)

    for name, ours, theirs in chosen:
        timed = {call.text: samples(call, call is ours) for call in (ours, *theirs)}
        for _ in range(rounds):
            for each in timed.values():
                each.take()
        own, *plain = (statistics.median(timed[call.text].values) * 1e3 for call in (ours, *theirs))
        click.echo(f"{own / sum(plain):6.3f} {own:9.4f} ms {sum(plain):9.4f} ms  {name}")


if __name__ == "__main__":
    main()
