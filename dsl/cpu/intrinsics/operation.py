"""Lane-wise operations: a portable meaning, and the instructions that do it faster."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tvm import tirx

from tilewright.dsl.expr import Expr, lanes_of, retyped
from tilewright.targets.target import Target

Definition = Callable[..., Expr]

OPERATIONS: dict[str, "Operation"] = {}
LLVM_HELPERS: dict[str, str] = {}


@dataclass
class Operation:
    """Calling it leaves a call in the expression, to be resolved once vectors are known."""

    name: str
    result: str
    meaning: Definition
    instructions: list[tuple[str, int, Definition]] = field(default_factory=list)

    def __call__(self, *operands: Expr) -> Expr:
        return tirx.call_pure_extern(retyped(operands[0], self.result), self.name, *operands)

    def instruction(self, feature: str, lanes: int) -> Callable[[Definition], Definition]:
        """Register the way to do `lanes` at a time on a CPU with `feature`."""

        def register(lowering: Definition) -> Definition:
            self.instructions.append((feature, lanes, lowering))
            return lowering

        return register

    def lower(self, target: Target, *operands: Expr) -> Expr:
        total = lanes_of(operands[0])
        for feature, lanes, lowering in sorted(self.instructions, key=lambda way: -way[1]):
            if feature in target.features and total % lanes == 0:
                starts = range(0, total, lanes)
                return join([lowering(*(part(x, at, lanes) for x in operands)) for at in starts])
        return self.meaning(*operands)


def operation(result: str, name: str | None = None) -> Callable[[Definition], Operation]:
    """Define an operation by its meaning, which must work on scalars and on any vector."""

    def define(meaning: Definition) -> Operation:
        defined = Operation(f"tilewright.{name or meaning.__name__}", result, meaning)
        OPERATIONS[defined.name] = defined
        return defined

    return define


def part(vector: Expr, start: int, lanes: int) -> Expr:
    if lanes_of(vector) in (1, lanes):
        return vector
    return tirx.Shuffle([vector], list(range(start, start + lanes)))


def join(parts: list[Expr]) -> Expr:
    if len(parts) == 1:
        return parts[0]
    return tirx.Shuffle(parts, list(range(sum(lanes_of(vector) for vector in parts))))


def llvm(name: str, result: str, *operands: Expr) -> Expr:
    """A call of one of LLVM's intrinsics."""
    return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *operands)


def llvm_helper(name: str, result: str, source: str) -> Definition:
    """A function in LLVM's own language, for what TVM's cannot say."""
    LLVM_HELPERS[name] = source
    call = tirx.call_extern if result == "void" else tirx.call_pure_extern
    return lambda *operands: call(result, name, *operands)
