"""A `torch.compile` that leaves the user's own compilations as they were."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, pgo

_MOST_LEFT = 32


@contextmanager
def compiled_apart(
    model: Callable[..., object], backend: Callable[..., object]
) -> Iterator[Callable[..., object]]:
    """The model for static shapes. Dynamo then forgets the traces, their count and their shapes."""
    compiled = torch.compile(model, backend=backend, dynamic=False, isolate_recompiles=True)
    with (
        patch.object(convert_frame, "FRAME_COMPILE_COUNTER", Counter()),
        patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
    ):
        try:
            yield compiled
        finally:
            _forget(getattr(compiled, "dynamo_ctx", compiled)._isolate_recompiles_id)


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
