"""An attention's mask in the least form that its kernel takes."""

from collections import Counter
from math import inf

from tilewright.frontends.graph.moves import Moves
from tilewright.frontends.graph.programs import traced
from tilewright.frontends.graph.tensor import Tensor, checked, computed, ranked, stored_as
from tilewright.problems import masks, sizes, terms
from tilewright.problems.drivers.sdpa import MASK_BUFFERS
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import Shape
from tilewright.problems.terms import Term

_HIDES = -6e4
"""Added to a score, this leaves it no weight beside one that gets 0."""
_QUERY, _KEY = 2, 3


def mask_for(
    g: Moves, given: Tensor, scores: Shape, type: DType
) -> tuple[Tensor | None, int | None]:
    """What to add to the scores, if anything; or how many keys past its own a query sees."""
    mask = ranked(checked(given), 4)
    if len(mask.shape) > 4 or any(n not in (1, scores[d]) for d, n in enumerate(mask.shape)):
        raise InputError(f"{given} does not broadcast to scores of {list(scores)}")
    if mask.type.is_integer:
        mask = stored_as(g.where(mask, 0.0, -inf), type)
    term, _ = traced(mask)
    if term == terms.number(0.0):
        return None, None
    offset = _causal_offset(term)
    if offset in (0, scores[_KEY] - scores[_QUERY]) and sizes.least(offset or 0) >= 0:
        return None, offset
    varying = {each.whole for each in term.walk() if each.op == "index"}
    forms = (masks.apply(form, scores) for form in sorted(MASK_BUFFERS.values(), key=int.bit_count))
    shape = next(form for form in forms if all(form[dim] == scores[dim] for dim in varying))
    if shape == mask.shape:
        return mask, None
    at = [terms.index(dim) if dim in varying else terms.number(0) for dim in range(4)]
    return computed(shape, mask.type, terms.load(0, mask.type, at), [mask]), None


def _causal_offset(term: Term) -> int | None:
    """The n of a mask that is 0 where `key <= query + n`, and hides all else."""
    while term.op in ("to_bf16", "to_f16"):
        term = term.operands[0]
    if term.op != "where" or any(each.op != "number" for each in term.operands[1:]):
        return None
    test, x, y = term.operands
    if max(x.value, y.value) != 0 or not min(x.value, y.value) <= _HIDES:
        return None
    holds = x.value == 0
    while test.op == "not":
        test, holds = test.operands[0], not holds
    if test.op not in ("lt", "le", "gt", "ge"):
        return None
    # Where a query sees a key, `sign * (left - right) + strict <= 0`.
    sign, strict = 1 if (test.op[0] == "l") == holds else -1, (test.op[1] == "t") == holds
    parts: Counter[object] = Counter()
    _add_up(terms.apply("sub", *test.operands), sign, parts)
    offset = -parts.pop("number", 0) - strict
    return offset if parts == Counter({terms.index(_KEY): 1, terms.index(_QUERY): -1}) else None


def _add_up(term: Term, sign: int, parts: Counter[object]) -> None:
    if term.is_real or term.op not in ("add", "sub", "number"):
        parts[term] += sign
    elif term.op == "number":
        parts["number"] += sign * term.whole
    else:
        _add_up(term.operands[0], sign, parts)
        _add_up(term.operands[1], sign if term.op == "add" else -sign, parts)
