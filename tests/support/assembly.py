"""Reading a kernel's assembly."""

import re


def inner_loops(assembly):
    """The instructions of each run of code that ends in a jump back to its start."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly, re.MULTILINE | re.DOTALL)
    bodies = (body.partition(f"{label}\n")[:2] for label, body in blocks)
    return [re.findall(r"^\t([a-z].*)", body, re.MULTILINE) for body, jump in bodies if jump]
