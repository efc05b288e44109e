"""Attention for servers, as plain attention on each sequence's own queries and keys."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from ml_dtypes import finfo

from tilewright.kernels.reference.attributes import dequantized
from tilewright.kernels.reference.bounds import TINY, Array, Bounds, wide
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.sequences import Sequences
from tilewright.problems.tensor import TensorSpec


def each_alone(
    problem: AttentionProblem, inputs: Mapping[str, Array], plain: Callable[..., dict[str, Bounds]]
) -> dict[str, Bounds]:
    caches = {name: inputs[name].copy() for name in problem.outputs if name != "dst"}
    given, count = {**inputs, **caches}, problem.sequences.count
    for sequence in range(count if problem.new else 0):
        for name in ("key", "value"):
            _append(problem, given, name, sequence)
    query, dst = dequantized(given, "query"), np.zeros((3, *problem.dst.shape))
    for sequence in range(count):
        sample, rows = _rows(problem, given, sequence)
        length = np.clip(_length(problem, given, sequence), 0, problem.capacity)
        samples, slots = _places(problem, given, sequence, np.arange(length))
        samples = np.clip(samples, 0, len(given["key"]) - 1)
        k, v = (_gathered(given, name, samples, slots) for name in ("key", "value"))
        own = {"query": query[None, sample, :, rows], "key": k.swapaxes(2, 3), "value": v}
        if "mask" in given:
            own["mask"] = given["mask"][None, sample % len(given["mask"]), ..., :length]
        if "sm_scale" in given:
            own["sm_scale"] = given["sm_scale"]
        shape = own["query"].shape
        src, result = (TensorSpec.plain((*shape[:3], n), problem.src.type) for n in _sizes(problem))
        alone = replace(problem, src=src, dst=result, sequences=Sequences(1), new=())
        found = plain(alone, own)["dst"]
        dst[:, sample, :, rows] = np.concatenate([found.value, found.low, found.high])
    return {"dst": Bounds(*dst), **{name: Bounds.around(wide(x)) for name, x in caches.items()}}


def examples(problem: AttentionProblem, rng: np.random.Generator) -> dict[str, Array]:
    """Sequences of unequal lengths, which nearly fill their caches. No two share a page."""
    kind, capacity = problem.sequences, problem.capacity
    shares = np.cumsum([0, *rng.uniform(0.5, 1.5, kind.count)])
    totals = {"query_offsets": problem.src.shape[2], "key_offsets": capacity}
    made = {name: np.rint(shares / (shares[-1] or 1) * total) for name, total in totals.items()}
    if kind.pages is not None:
        pool, *_, size = problem.keys.shape
        table = np.full(max(pool, kind.count * kind.pages), -1)
        table[:pool] = rng.permutation(pool)
        made["block_table"] = table[: kind.count * kind.pages].reshape(kind.pages, kind.count).T
        capacity = min(capacity, pool // max(1, kind.count) * size)
    if kind.keys == "lengths":
        made["key_length"] = capacity - rng.integers(0, capacity // 8 + 2, kind.count)
    return made


def _sizes(problem: AttentionProblem) -> tuple[int, int]:
    return problem.src.shape[3], problem.dst.shape[3]


def _span(offsets: Array, sequence: int, total: int) -> slice:
    ends = np.maximum.accumulate(np.clip(offsets, 0, total))
    return slice(int(ends[sequence]), int(ends[sequence + 1]))


def _rows(problem: AttentionProblem, given: Mapping[str, Array], s: int) -> tuple[int, slice]:
    total = problem.src.shape[2]
    packed = problem.sequences.packed
    return (0, _span(given["query_offsets"], s, total)) if packed else (s, slice(0, total))


def _length(problem: AttentionProblem, given: Mapping[str, Array], s: int) -> int:
    if "key_offsets" in given:
        span = _span(given["key_offsets"], s, problem.capacity)
        return int(span.stop - span.start)
    lengths = given.get("key_length", problem.capacity)
    return int(np.broadcast_to(lengths, problem.sequences.count)[s])


def _places(
    problem: AttentionProblem, given: Mapping[str, Array], s: int, positions: Array
) -> tuple[Array, Array]:
    """The sample or page of each of a sequence's positions, and the slot there."""
    if "key_offsets" in given:
        return 0 * positions, positions + _span(given["key_offsets"], s, problem.capacity).start
    if "block_table" in given:
        pages, slots = np.divmod(positions, problem.keys.shape[3])
        return given["block_table"][s, pages], slots
    return 0 * positions + s, positions


def _by_token(name: str, array: Array) -> Array:
    """A view as [sample, token, head, channel]."""
    return array.transpose(0, 3, 1, 2) if "key" in name else array.swapaxes(1, 2)


def _gathered(given: Mapping[str, Array], name: str, samples: Array, slots: Array) -> Array:
    """The values of some tokens, as [1, head, token, channel]."""
    pool, tokens = _by_token(name, given[name]).shape[:2]

    def some(x: Array) -> Array:
        return x[None, samples * len(x) // pool, slots * x.shape[1] // tokens]

    parts = {
        n: some(_by_token(n, x)) for n, x in given.items() if n.startswith(name) and x.ndim == 4
    }
    return dequantized(parts, name).swapaxes(1, 2)


def _append(problem: AttentionProblem, given: Mapping[str, Array], name: str, s: int) -> None:
    """In float32, step for step as the manual says: any rounding can change what is stored."""
    sample, rows = _rows(problem, given, s)
    new: Array = _by_token(name, given[f"new_{name}"])[sample, rows].astype(np.float32)
    positions = np.arange(-len(new), 0) + _length(problem, given, s)
    fits = (positions >= 0) & (positions < problem.capacity)
    samples, slots = _places(problem, given, s, positions[fits])
    cache, type = _by_token(name, given[name]), problem.inputs[name].type
    exists = (samples >= 0) & (samples < len(cache))
    new, at = new[fits][exists], (samples[exists], slots[exists])
    limit = np.float32(127 if type.is_integer else finfo(cache.dtype).max)
    if f"{name}_scales" in given:
        scales = _by_token(name, given[f"{name}_scales"])
        if f"{name}_scales" in problem.outputs:
            scales[at] = np.abs(new).max(2, keepdims=True) / limit
        each = np.broadcast_to(scales, (*cache.shape[:2], *scales.shape[2:]))[at]
        new = new / np.maximum(each.astype(np.float32), np.float32(TINY))
    if type.bits == 8:
        new = np.clip(np.rint(new) if type.is_integer else new, -limit, limit)
    cache[at] = new.astype(cache.dtype)
