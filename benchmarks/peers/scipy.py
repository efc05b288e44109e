"""SciPy's sparse product, which runs on one thread. It is called from Python."""

import time
from collections.abc import Sequence
from typing import Any

from scipy import sparse

from peers.side import Buffers, NotOfferedError, Side, values


def side(problem: Any, sets: Sequence[Buffers]) -> Side:
    name, specs = problem.encoding.operand, problem.inputs
    if problem.encoding.form != "csr" or problem.attributes.post_ops or "bia" in specs:
        raise NotOfferedError("only plain CSR products are wired to SciPy")
    operands = {n: values(specs[n], sets[0][n]) for n in ("src", "wei") if n != name}
    indices = (sets[0][f"{name}_{part}"].view("int32") for part in ("indices", "indptr"))
    data = values(specs[f"{name}_data"], sets[0][f"{name}_data"])
    operands[name] = sparse.csr_array((data, *indices), problem.matrix.shape)

    def multiply() -> Any:
        return operands["src"] @ operands["wei"]

    def timer(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            multiply()
        return time.perf_counter() - start

    return Side("SciPy", "csr", timer, multiply)
