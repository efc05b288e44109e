"""A `torch.compile` that leaves the user's own compilations as they were."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from types import CodeType
from unittest.mock import patch

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, pgo

_Function = Callable[..., object]

_MOST_LEFT = 32
_CAN_ISOLATE = "isolate_recompiles" in signature(torch.compile).parameters
"""PyTorch 2.11, which GPU hosts still have, cannot."""


@contextmanager
def compiled_apart(model: _Function, backend: _Function, dynamic: bool) -> Iterator[_Function]:
    """The compiled model. Dynamo then forgets the traces, their count and their shapes."""
    with (
        patch.object(convert_frame, "FRAME_COMPILE_COUNTER", Counter()),
        patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
        (_isolated if _CAN_ISOLATE else _shared)(model, backend, dynamic) as compiled,
    ):
        yield compiled


@contextmanager
def _isolated(model: _Function, backend: _Function, dynamic: bool) -> Iterator[_Function]:
    compiled = torch.compile(model, backend=backend, dynamic=dynamic, isolate_recompiles=True)
    try:
        yield compiled
    finally:
        _forget(getattr(compiled, "dynamo_ctx", compiled)._isolate_recompiles_id)


@contextmanager
def _shared(model: _Function, backend: _Function, dynamic: bool) -> Iterator[_Function]:
    """Where traces cannot be counted apart, all those of a function that we traced are dropped."""

    def traces() -> dict[CodeType, int]:
        codes = filter(None, [each() for each in convert_frame.input_codes.seen])
        return {code: len(eval_frame._debug_get_cache_entry_list(code)) for code in codes}

    before = traces()
    try:
        with torch._dynamo.config.patch(recompile_limit=max(before.values(), default=0) + 256):
            yield torch.compile(model, backend=backend, dynamic=dynamic)
    finally:
        with convert_frame.compile_lock:
            for code, count in traces().items():
                if count > before.get(code, 0):
                    eval_frame.reset_code(code)


def _forget(region: int) -> None:
    """Dynamo can only drop all of a function's traces. Where the user has some too, ours stay,
    counted apart, until they are many. Dropping the user's then costs one more compilation."""
    with convert_frame.compile_lock:
        for code in filter(None, [each() for each in convert_frame.input_codes.seen]):
            if ours := len(eval_frame._get_cache_entries_for_region(code, region)):
                total = eval_frame._get_total_cache_entry_count(code)
                usual = len(eval_frame._get_cache_entries_for_region(code, -1))
                if ours == total or total - usual > _MOST_LEFT:
                    eval_frame.reset_code(code)
