"""The texts by which C finds a kernel. It has no parser, so they are listed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_lowercase

from tilewright.problems import Problem, parse, ranges, sizes
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network

_MOST_FORMS = 128
_SIZE = re.compile(r"\{[^{}]*\}")


class Spellings:
    """`texts` are as runtime/c/tables.h describes them, and `forms` the lengths that vary.

    The kernel of `problem` stands for those that were `given`, which the user `wrote` so.
    """

    def __init__(
        self, problem: Problem, given: Sequence[Problem], wrote: Mapping[str, list[str]]
    ) -> None:
        self._ranges = problem.ranges
        self.forms: list[int] = [sizes.named(each) for each in problem.ranges.values()]
        for spec in (*problem.inputs.values(), *problem.outputs.values()):
            for size in spec.shape:
                self.coded(size)
        texts = [text for each in (problem, *given) for text in _usual(each)]
        texts += [text for each in given for text in wrote.get(each.text, [])]
        is_primitive = problem.ranges and not isinstance(problem, Network)
        calls = (each for text in texts for each in self._of_calls(text)) if is_primitive else ()
        self.texts = list(dict.fromkeys([problem.text.encode(), *calls, *map(str.encode, texts)]))

    def coded(self, size: int) -> int:
        """A number as it is, and -1 - i for `forms[i]`."""
        if not isinstance(size, sizes.Size):
            return size
        self.forms += [size] * (size not in self.forms)
        return -1 - self.forms.index(size)

    def _of_calls(self, text: str) -> Iterator[bytes]:
        """With any numbers for its sizes, and with any sample point."""
        *words, last = text.split()
        masks = [word for word in words if word.startswith(f"--{ranges.MASKS}=")]
        if masks and "{" not in last:
            src, _, rest = last.partition(":")
            *batch, _, k = src.lower().split("x")
            last = "x".join([*batch, f"{{{ranges.ROWS}}}", k]) + f":{rest}"
        bare = [word for word in words if not word.startswith("--size=")]
        for kept in (bare, [word for word in bare if word not in masks]):
            yield self._marked(" ".join([*kept, last]))
        if bare != words:
            marks = (f"{r._replace(at=None)}@{{{r.name}}}" for r in self._ranges.values())
            declared = self._marked(f" --size={'+'.join(marks)} ")
            yield " ".join(bare).encode() + declared + last.encode()

    def _marked(self, text: str) -> bytes:
        def mark(found: re.Match[str]) -> str:
            size = sizes.read(found[0], self._ranges)
            form = -1 - self.coded(size)
            return f"*{chr(0xDC80 + form)}" if 0 <= form < _MOST_FORMS else str(size)

        return _SIZE.sub(mark, text).encode(errors="surrogateescape")


def _usual(problem: Problem) -> list[str]:
    """Its text, and that with defaults left out or written in full."""
    texts = [problem.text]
    for word in problem.text.split()[1:-1]:
        others = [""]
        if word.startswith("--dt=") and ":" not in word:
            others.append(f" {word}" + 2 * word.replace("--dt=", ":"))
        edits = [text.replace(f" {word} ", f"{other} ") for text in texts for other in others]
        texts += [text for text in edits if _means(text, problem)]
    if wei := problem.inputs.get("wei"):
        tag = f" --wtag={ascii_lowercase[: len(wei.shape)]} "
        if _means(problem.text.replace(" ", tag, 1), problem) and "--wtag" not in problem.text:
            texts += [text.replace(" ", tag, 1) for text in texts]
    return texts


def _means(text: str, problem: Problem) -> bool:
    try:
        return parse(text).text == problem.text
    except InputError:
        return False
