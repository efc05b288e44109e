"""What a schedule returns."""

from typing import Protocol

from tilewright.deploy.image import Image
from tilewright.spaces.space import Config


class Program(Protocol):
    """A scheduled declaration, ready to be read or compiled."""

    def script(self) -> str:
        """The scheduled IR."""

    def assembly(self) -> str:
        """The machine code, as text."""

    def compile(self, config: Config, prefix: str) -> Image:
        """The object code, with every symbol starting with `prefix`."""
