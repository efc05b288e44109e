"""A record belongs to code: a config's code may change only when its schedule's version does."""

import pytest

from support.code_hashes import rebuilt, schedule_of, stored
from tilewright.dsl.cuda import nvcc

# The first pair of each schedule on each target. `python -m support.code_hashes` builds them all.
PAIRS = {f"{schedule_of(pair)}-{pair['target']}": pair for pair in reversed(stored())}


@pytest.mark.parametrize("name", sorted(PAIRS))
def test_code_changes_only_with_the_version(name):
    if name.startswith("cuda") and nvcc.find() is None:
        pytest.skip("no nvcc")
    assert rebuilt(PAIRS[name]) == PAIRS[name], (
        "raise the space's version, then run `python -m support.code_hashes --update` in tests/"
    )
