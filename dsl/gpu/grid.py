"""One launch: a TIRx function under construction, and what a back end supplies to write it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, ClassVar

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import Expr, Stmt, narrow_sizes
from tilewright.dsl.gpu.scalars import Scalar, with_scalars
from tilewright.dsl.gpu.statements import Registers, bind
from tilewright.problems import sizes
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.module import NARROW_LIMIT

if TYPE_CHECKING:
    from tilewright.dsl.gpu.evaluate import Evaluator
    from tilewright.dsl.gpu.storage import Storage

SCRATCH = "scratch"
_MOST_BLOCKS, _MOST_BYTES = (1 << 31) - 1, 1 << 62
_KERNEL_LAUNCH = 2  # TVM's calling convention for a function that the host launches


@dataclass(frozen=True)
class GlobalTensor:
    """A tensor in device memory, `offset` bytes into an argument, the packed weights or scratch."""

    base: str
    spec: TensorSpec
    offset: int = 0


@dataclass(eq=False)
class Grid(ABC):
    """The `blocks` of `threads` of one launch, while the code of a thread is being written.

    `block`, `thread`, `warp` and `lane` are the thread's indices, and `evaluate` computes declared
    expressions in it. An address in shared memory is an integer that counts bytes.
    """

    warp_size: ClassVar[int]
    storage: ClassVar["Storage"]

    name: str
    blocks: int
    threads: int
    cluster: int = 1
    resident: int = 1
    persistent: bool = False
    overlaps: bool = False
    shared_bytes: int = 0
    pointers: dict[GlobalTensor, Expr] = field(default_factory=dict)
    aligned: set[str] = field(default_factory=set, repr=False)
    missing: dict[object, str] = field(default_factory=dict)  # calls that the schedule must make
    evaluate: "Evaluator" = field(init=False, repr=False)
    wanted: int = field(default=1, repr=False)  # a size that is 0 in the calls that skip it
    narrow_extent: int = field(default=0, repr=False)  # a size that each call has to check
    scalars: dict[Scalar, Expr] = field(default_factory=dict, repr=False)

    def shared(self, size: int, alignment: int = 16) -> Expr:
        """Allocate `size` bytes of the block's shared memory, and return their address."""
        start = -(-self.shared_bytes // alignment) * alignment
        self.shared_bytes = start + size
        return self._shared + start

    def address(self, place: GlobalTensor, offset: Expr, type: str = "uint8") -> Expr:
        """The address of element `offset`, of that type, for an access of several elements."""
        self.aligned.add(place.base)
        return tirx.address_of(self.view(place, type)[offset])

    @abstractmethod
    def load(
        self, space: str, address: Expr, count: int = 1, type: str = "uint32", where: Expr = None
    ) -> Registers:
        """Load 1, 2 or 4 values of 32 bits from an aligned address in `global` or `shared`.

        Unless the condition `where` holds, memory is not touched and the values are zeros.
        """

    @abstractmethod
    def store(self, space: str, address: Expr, words: Sequence[Expr]) -> None:
        """Store 1, 2 or 4 values of 32 bits at an aligned address in `global` or `shared`."""

    @abstractmethod
    def sync(self) -> None:
        """Wait for all the threads of the block, and see what they have written."""

    @abstractmethod
    def launched(self) -> Expr:
        """How many blocks run. For a persistent launch, that may be fewer than `blocks`."""

    @abstractmethod
    def shuffle(self, x: Expr, lane: Expr, xor: bool = True) -> Expr:
        """`x` as another lane of the warp holds it: this one's number xor `lane`, or `lane`."""

    @abstractmethod
    def exp2(self, x: Expr) -> Expr:
        """Two to a float32 power, to 2 ulp. Results below 2^-126 are 0."""

    @abstractmethod
    def reciprocal(self, x: Expr) -> Expr:
        """One over a float32, to 1 ulp. Results below 2^-126 are 0."""

    def pack(self, type: DType, values: Sequence[Expr]) -> list[Expr]:
        """Round values to a stored type, and pack them into 32-bit words, the first lowest."""
        return self.storage.pack(type, values)

    def decode(self, type: DType, bits: Expr, position: Expr = 0) -> Expr:
        """The value of the element at a position in a word of a stored type."""
        return self.storage.decode(type, bits, position)

    def unpack(self, type: DType, words: Sequence[Expr], count: int) -> list[Expr]:
        """The values of the first `count` elements in words of a stored type."""
        per_word = 32 // type.bits
        return [self.decode(type, words[i // per_word], i % per_word) for i in range(count)]

    def prefetch(self, address: Expr) -> None:  # noqa: B027
        """Ask the last level of cache for the line at an address in device memory."""

    def admit_next(self) -> None:  # noqa: B027
        """Let the next launch in the stream set itself up, as far as there is room."""

    def await_inputs(self) -> None:
        """Wait for the launch before this one to end. See `early` of `Loops.launch`."""
        self.missing.pop("inputs", None)

    @abstractmethod
    def extreme(self, greatest: bool, a: Expr, b: Expr, keeps_nan: bool) -> Expr:
        """A float maximum or minimum. Where either is NaN it is NaN, or else `b`."""

    @abstractmethod
    def write_shared(self, address: Expr, source: Registers) -> None:
        """Store one register of 32 or 64 bits in shared memory."""

    @abstractmethod
    def read_shared(self, address: Expr, target: Registers) -> None:
        """Load one register of 32 or 64 bits from shared memory."""

    @abstractmethod
    def _quotient(self, x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        """The floor of `x * multiplier / 2 ** (31 + shift)`, where the multiplier is unsigned."""

    @abstractmethod
    def _shared_start(self) -> Expr:
        """Declare the block's shared memory, and give its address."""

    def _name_of(self, place: GlobalTensor) -> str:
        return place.base

    def _prologue(self) -> list[Expr]:
        """Write what must run first, once the body is known, and return any more parameters."""
        return []

    @contextmanager
    def trace(self, evaluator: Callable[["Grid"], "Evaluator"]) -> Iterator[None]:
        """Make the statements written within the body of `function`."""
        self.evaluate, blocks = evaluator(self), min(sizes.greatest(self.blocks), _MOST_BLOCKS)
        self._views: dict[tuple[GlobalTensor, str], Expr] = {}
        with (
            narrow_sizes(inf if self.evaluate.index_type == "int32" else NARROW_LIMIT),
            IRBuilder() as module,
            builder.prim_func(),
            builder.launch_thread("blockIdx.x", blocks) as self.block,
            builder.launch_thread("threadIdx.x", self.threads) as self.thread,
        ):
            self._shared = bind(self._shared_start())
            self.lane = bind(self.thread % self.warp_size)
            # Through a shuffle, the compiler knows that a warp agrees on it.
            self.warp = bind(self.shuffle(self.thread // self.warp_size, 0, xor=False))
            yield
            if self.missing:
                raise InputError(f"the launch ends without {next(iter(self.missing.values()))}")
        views = [tirx.DeclBuffer(v, data=self.pointers[p]) for (p, _), v in self._views.items()]
        with IRBuilder() as prologue, builder.prim_func():
            more = self._prologue()
        attributes = {
            "global_symbol": self.name,
            "calling_conv": _KERNEL_LAUNCH,
            "tirx.launch_bounds_min_blocks_per_sm": self.resident,
        }
        body: Stmt = tirx.SeqStmt([*views, prologue.get().body, module.get().body])
        body, self.scalars = with_scalars(body, self._quotient)
        parameters = [*self.pointers.values(), *more, *self.scalars.values()]
        self.function = tirx.PrimFunc(parameters, body).with_attr(attributes)

    def view(self, place: GlobalTensor, type: str) -> Expr:
        """A flat buffer over a tensor's memory."""
        if place not in self.pointers:
            self.pointers[place] = tirx.Var(self._name_of(place), builder.handle("uint8").ty)
        if (place, type) not in self._views:
            size = tirx.const(min(sizes.greatest(place.spec.nbytes), _MOST_BYTES), "int64")
            self._views[place, type] = tirx.decl_buffer(
                size, type, self._name_of(place), layout=None
            )
        return self._views[place, type]


def carrier(type: DType) -> str:
    """The type through which one element is loaded."""
    return {DType.F64: "float64", DType.S64: "int64"}.get(type, f"uint{max(8, type.bits)}")
