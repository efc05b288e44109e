"""The knobs of attention's backward pass."""

from collections.abc import Iterable

from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.sharing import EVEN
from tilewright.schedules.space import Space, knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import MANY_THREADS


class AttentionGradientSpace(Space):
    name = "attention_gradient"
    family = "composite"
    drivers = ("backward.sdpa",)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Gradient) and isinstance(problem.forward, AttentionProblem)
        self.forward = problem.forward
        if any(spec.layout.blocks or not spec.span for spec in problem.inputs.values()):
            raise UnsupportedError("backward attention takes no blocked layouts or empty tensors")
        samples, self.kv_heads, _, self.keys = self.forward.keys.shape
        self.tasks, self.on_device = samples * self.kv_heads, machine.target.backend.on_device
        self.version += not self.on_device  # It calls the forward kernel.

    @knob
    def heads(self, c: Config) -> Iterable[str]:
        """With `apart`, each thread takes whole heads through every kernel, which suits many heads.
        With `together`, all threads share each kernel, over all heads at once."""
        return ["together"] if self.on_device else ["apart", "together"]

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The queries in one block. Scratch memory holds their scores against all the keys, so a
        smaller block stays in cache and a larger one makes faster products."""
        sizes: tuple[int, ...] = (
            (128, 256, 512, 1024) if self.on_device else (32, 64, 96, 128, 192, 256)
        )
        sizes += (512, 1024) * (self.machine.threads >= MANY_THREADS)
        return dict.fromkeys(min(size, self.forward.src.shape[2]) for size in sizes)

    def default(self) -> Config:
        threads = self.machine.threads
        balance = self.tasks / threads / -(-self.tasks // threads)
        rows = 512 if self.on_device else max(64, self.machine.l2 // 24 // self.keys)
        many = threads >= MANY_THREADS and not self.on_device
        if balance > (1 / EVEN if many else 0.7):
            return self.nearest({"heads": "apart", "rows": rows})
        if many:  # The blocks of all heads lie in the caches of all threads.
            rows = max(rows, 256, rows * threads // self.tasks)
        return self.nearest({"heads": "together", "rows": rows})
