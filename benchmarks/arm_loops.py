"""Estimate, with llvm-mca, how near the Arm kernels' inner loops come to a core's peak.

    python benchmarks/arm_loops.py [--mca llvm-mca-22]

The peak is the rate of a loop's own multiplies with all else left out. Every load is taken to hit
L1, so this is a property of the code and not a speed.
"""

import re
import subprocess
from collections.abc import Sequence

import click

from tilewright.problems import parse
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host

CORES = "neoverse-n2", "neoverse-v1", "neoverse-v2"
TYPES = {"neon": "f32", "neon_dotprod": "s8:s8:s32", "neon_i8mm": "u8:s8:s32", "neon_bf16": "bf16"}
PRODUCT = "192x1024:1024x384"
INT4 = f"matmul --dt=s8:s4:f32 --attr-scales=src:3:f32:1x32+wei:3:bf16:32x1 {PRODUCT}"
LOOP = re.compile(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)^\tb\S*\t\1$", re.MULTILINE | re.DOTALL)


def multiplies(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if re.match(r"\w*(mmla|dot|fmla)\b", line)]


def cycles(mca: str, core: str, lines: Sequence[str]) -> int:
    command = mca, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"
    report = subprocess.check_output(command, input="\n".join(lines), text=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0])


@click.command()
@click.option("--mca", default="llvm-mca", help="The program, of LLVM 19 or later.")
def main(mca: str) -> None:
    click.echo(f"{'':28}spills  {'  '.join(CORES)}")
    for target, types in TYPES.items():
        texts = [
            f"matmul --dt={types} {PRODUCT}",
            f"conv --dir=FWD_I --dt={types} --stag=axb --dtag=axb mb1ic64oc96ih28kh3ph1",
            INT4 if ":" in types else f"sdpa --dt={types} 1x4x256x64:1x4x64x256:1x4x256x64",
        ]
        for text in texts:
            problem, machine = parse(text), host.resolve(target, 2, runnable=False)
            config = default_config(problem, machine)
            bodies = LOOP.findall(compiler.schedule(problem, machine, config).assembly())
            loops = (re.findall(r"^\t([a-z].*)", body, re.MULTILINE) for _, body in bodies)
            loop = max(loops, key=lambda lines: len(multiplies(lines)))
            shares = (cycles(mca, c, multiplies(loop)) / cycles(mca, c, loop) for c in CORES)
            row = f"{target:14}{config.dot:8}{sum('[sp' in line for line in loop):12}"
            click.echo(f"{row}{''.join(f'{share:13.0%}' for share in shares)}  {text}")


if __name__ == "__main__":
    main()
