"""Writes steps.md and knobs.md from the code's docstrings: `python docs/reference.py`."""

import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

from tilewright import lang
from tilewright.schedules.registry import SPACES

STEPS = """# Steps

Every name in `tilewright.lang`. The built-in schedules use these and nothing else of the compiler.
Start with the [tutorial](tutorial.md). `python docs/reference.py` writes this page."""

KNOBS = """# Knobs

Every schedule's plan and knobs, for `tw.compile(problem, config={...})`. Knobs are chosen in this
order, each among the values that the earlier ones leave; an illegal value's error lists those.
A knob marked * changes the packed weights. `python docs/reference.py` writes this page."""

PARTS = {
    "expressions": "Expressions",
    "stages": "Stages and their loops",
    "contraction": "Contractions",
    "streaming": "Rows, windows and passes",
    "compose": "Composite kernels",
    "gpu": "Any GPU: `lang.gpu`",
    "cuda": "NVIDIA's GPUs: `lang.cuda`, which also has every name of `lang.gpu`",
    "opencl": "Intel's matrix units: `lang.opencl`",
}
DEVICES = ("cuda",)
SHARED = {"composite": "every target", "gpu": "every GPU"}


def prose(doc: str) -> str:
    """A docstring as Markdown. A paragraph that is no sentence, such as a loop nest, is code."""
    paragraphs = inspect.cleandoc(doc).split("\n\n")
    is_text = re.compile(r"[A-Z`(\d].*[.:)]|[a-z].*\.", re.DOTALL).fullmatch
    return "\n\n".join(
        each
        if each.startswith("- ") or (is_text(each) and "\n  " not in each)
        else f"```\n{textwrap.dedent(each)}\n```"
        for each in paragraphs
    )


def call(name: str, value: object) -> str:
    """How it is called, without the types."""
    if not inspect.isfunction(value):
        return name
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(value).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return re.sub(r"=<[^>]*>+", "=...", f"{name}{inspect.Signature(parameters)}")


def members(kind: type, listed: set[type]) -> dict[str, object]:
    """The documented methods and properties of a class, and of its bases that have no entry."""
    found: dict[str, object] = {}
    for base in kind.__mro__:
        if base is not kind and (base in listed or not base.__module__.startswith("tilewright")):
            break
        for name, member in vars(base).items():
            member = getattr(member, "fget", getattr(member, "func", member))
            member = getattr(member, "__func__", member)
            if not name.startswith("_") and inspect.isfunction(member) and member.__doc__:
                found.setdefault(name, member)
    return {name: f for name, f in found.items() if not f.__doc__.startswith("Not public.")}


def exports() -> dict[str, dict[str, object]]:
    modules = {title: import_module(f"tilewright.dsl.lang.{part}") for part, title in PARTS.items()}
    found = {title: {n: getattr(m, n) for n in m.__all__} for title, m in modules.items()}
    for title in (PARTS[device] for device in DEVICES):
        found[title] = {n: v for n, v in found[title].items() if getattr(lang.gpu, n, 0) is not v}
    own = {
        name: getattr(lang, name)
        for name in ("operator", "gradient", "Schedule", "knob", "loop_nest")
    }
    return {"Operators and schedules": own, **found}


def is_described(value: object) -> bool:
    """Whether it is a class or function of ours, as opposed to a constant or an alias."""
    ours = str(getattr(value, "__module__", "")).startswith("tilewright")
    return ours and (inspect.isclass(value) or inspect.isfunction(value))


def steps_page() -> str:
    text, parts = [STEPS], exports()
    listed = {value for part in parts.values() for value in part.values() if inspect.isclass(value)}
    for title, part in parts.items():
        text.append(f"## {title}")
        if others := [f"`{name}`" for name, value in part.items() if not is_described(value)]:
            text.append(f"Types and constants: {', '.join(others)}.")
        for name, value in part.items():
            if is_described(value):
                text += [f"### `{call(name, value)}`", prose(value.__doc__ or "")]
            if is_described(value) and inspect.isclass(value):
                for method, member in members(value, listed).items():
                    plain = not inspect.isfunction(inspect.getattr_static(value, method))
                    label = method if plain and call("", member) == "()" else call(method, member)
                    text.append(f"**`{name}.{label}`** {prose(member.__doc__)}")
    return "\n\n".join(text) + "\n"


def knobs_page() -> str:
    text, seen = [KNOBS], set()
    for backend, spaces in SPACES.items():
        for space in (space for space in spaces if space not in seen):
            seen.add(space)
            folder = space.__module__.rpartition(".")[0]
            where = SHARED.get(folder.split(".")[2], backend)
            plan = import_module(f"{folder}.schedule").__doc__
            text += [f"## `{space.name}` on {where}", prose(plan)]
            rows = [
                f"| `{name}`{'*' * knob.changes_packing} | {meaning(space, name)} |"
                for name, knob in space.knobs.items()
            ]
            text += ["\n".join(["| Knob | Meaning |", "|---|---|", *rows])] * bool(rows)
    return "\n\n".join(text) + "\n"


def meaning(space: type, name: str) -> str:
    """A knob's docstring, or else that of the knob which it overrides."""
    knobs = (getattr(base, "knobs", {}).get(name) for base in space.__mro__)
    docs = (knob.values.__doc__ for knob in knobs if knob and knob.values.__doc__)
    return " ".join(next(docs, "").split())


PAGES = {"steps.md": steps_page, "knobs.md": knobs_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page())
