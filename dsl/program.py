"""What a schedule returns."""

from typing import Protocol

from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule


class Program(Protocol):
    """A scheduled declaration, ready to be read or compiled."""

    def script(self) -> str:
        """The scheduled IR."""

    def assembly(self) -> str:
        """The machine code, as text."""

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        """The object code, with every symbol starting with `prefix`."""
