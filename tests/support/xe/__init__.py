"""Intel's GPUs without one: an emulated device to run their code on, and Intel's own compiler."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from tilewright.dsl.opencl.source import source_of

_HERE = Path(__file__).parent
_DEVICES = {"opencl:pvc": "pvc", "opencl:dg2": "acm-g10"}


def emulator(folder):
    """Build it in a folder. Gives the environment of a process whose OpenCL devices it then is."""
    flags = "-std=gnu++20", "-O1", "-w", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-shared"
    library = "-fPIC", "-Wl,-soname,libOpenCL.so.1", "-o", f"{folder}/libOpenCL.so.1"
    source = f'-DSOURCES="{_HERE}"', _HERE / "device.cpp"
    subprocess.run(["c++", *flags, *library, *source], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "TILEWRIGHT_OPENCL_DEVICE": ""}


def disassembly(program):
    """What `ocloc` makes of each grid that a call launches."""
    device = "-device", _DEVICES[program.machine.target.name]
    options = f"-Dcl_intel_subgroup_matrix_multiply_accumulate {program.options}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "k.cl").write_text(source_of(program.run))
        for library in Path("/usr/lib").glob("*/libiga64.so.1"):  # It is sought by this name.
            (folder / "libiga64.so").symlink_to(library)
        for step in (
            ("compile", "-file", "k.cl", "-output", "k", "-output_no_suffix", "-options", options),
            ("disasm", "-file", "k", "-dump", "dump"),
        ):
            how = {"cwd": folder, "env": os.environ | {"LD_LIBRARY_PATH": name}, "text": True}
            done = subprocess.run(["ocloc", *step, *device], capture_output=True, **how)
            assert not done.returncode, done.stdout + done.stderr
        return [(folder / f"dump/{g.name}_KernelHeap.asm").read_text() for g in program.run]


def scratch_accesses(assembly):
    """Spills, and accesses to the surface that has the arrays which are not in registers."""
    return re.findall(r".*(?:scratch block|\bss\[a0).*", assembly)


def inner_loops(assembly):
    """The text from each label to a jump back to it, where that holds no other loop."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(L\d+):", assembly, re.MULTILINE)}
    jumps = re.finditer(r"\b(?:jmpi|goto|while)\b.*", assembly)
    spans = {
        (labels[label], jump.end())
        for jump in jumps
        for label in re.findall(r"L\d+", jump[0])
        if labels[label] < jump.start()
    }
    inner = (s for s in spans if not any(s != t and s[0] <= t[0] and t[1] <= s[1] for t in spans))
    return [assembly[start:end] for start, end in inner]
