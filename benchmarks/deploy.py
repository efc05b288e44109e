"""What a bundle costs beyond its kernels: size, loading, and a call from C and from Python.

python benchmarks/deploy.py
"""

import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

import numpy as np

import tilewright as tw
from tilewright import deploy
from tilewright.problems import read_workload
from tilewright.schedules import compiler
from tilewright.targets import host

HERE = Path(__file__).parent
TINY = "matmul 8x8:8x8"
LOADERS = {
    "the bundle's package": "import bundle",
    "deploy.load": "from tilewright import deploy; deploy.load(sys.argv[1])",
}


def output(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def size_and_loading(folder: Path) -> None:
    log = read_workload([str(HERE / "workloads/bert-base-bf16.log")]).problems
    problems = [problem for problem in log if problem.driver in ("matmul", "ip", "eltwise")]
    tw.export(problems, folder)
    shared = (folder / "libbundle.so").stat().st_size
    whole = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"BERT, {len(problems)} kernels: library {shared / 1e3:.0f} kB, all {whole / 1e3:.0f} kB")
    for label, load in LOADERS.items():
        code = f"import numpy, sys, time; t = time.perf_counter(); {load}"
        command = sys.executable, "-c", f"{code}; print(time.perf_counter() - t)", folder
        environment = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
        seconds = median(float(output(*command, **environment)) for _ in range(11))
        print(f"load through {label}: {1e3 * seconds:.1f} ms")


def call_from_c(folder: Path) -> None:
    [choice] = tw.export(TINY, folder, threads=1)
    module = compiler.build(choice.problem, choice.machine, choice.config)
    [region] = module.run.regions
    (folder / "bare.o").write_bytes(module.code)
    macros = f"-DREGION={region.symbol}", f"-DARGUMENTS={','.join(module.run.arguments)}"
    linked = folder / "bare.o", f"-I{folder}", f"-L{folder}", "-lbundle", f"-Wl,-rpath,{folder}"
    output("cc", "-O2", *macros, HERE / "deploy_call.c", *linked, "-o", folder / "call")
    through, bare = np.median(np.loadtxt(output(folder / "call").splitlines()), axis=0)
    print(f"from C: {through:.1f} ns a call, {through - bare:.1f} ns over the bare kernel")


def calls_from_python(folder: Path) -> None:
    src, wei, dst = np.ones((3, 8, 8), np.float32)
    kernel = deploy.load(folder).kernel(TINY)
    names = {"np": np, "a": src, "w": wei, "out": dst, "kernel": kernel}
    names |= {"layer": kernel.bind(wei=wei), "compiled": tw.compile(TINY).bind(wei=wei)}
    calls = (
        "layer(src=a, dst=out)",
        "layer(src=a)",
        "kernel(src=a, wei=w, dst=out)",
        "compiled(src=a, dst=out)",
        "np.matmul(a, w, out=out)",
    )
    rounds = [[timeit.timeit(c, globals=names, number=2000) for c in calls] for _ in range(51)]
    for call, seconds in zip(calls, np.median(rounds, axis=0) / 2000, strict=True):
        print(f"from Python: {call} {1e6 * seconds:.2f} us")


def main() -> None:
    print(f"{host.model()}, {host.best_target()}")
    with tempfile.TemporaryDirectory() as temporary:
        size_and_loading(Path(temporary, "bert"))
        call_from_c(Path(temporary, "tiny"))
        calls_from_python(Path(temporary, "tiny"))


if __name__ == "__main__":
    main()
