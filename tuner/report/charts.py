"""Charts as inline SVG. Every label is escaped here."""

import math
from collections.abc import Iterable, Sequence
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT = 520, 330
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 24, 12, 44


class ChartAxis:
    """A range that holds the values, with round ticks."""

    def __init__(self, title: str, values: Iterable[float], log: bool = False) -> None:
        self.title, self._log = title, log
        scaled = [self._scale(value) for value in values] or [0.0]
        low, high = min(scaled), max(scaled)
        if high - low < 1e-3:
            low, high = low - 0.05, high + 0.05
        rough = (high - low) / 7
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        step = max(step, 1) if log else step
        first, last = math.floor(low / step), math.ceil(high / step)
        self.ticks = [10.0 ** (i * step) if log else i * step for i in range(first, last + 1)]
        self.low, self.high = self.ticks[0], self.ticks[-1]

    def fraction(self, value: float) -> float:
        low, high = self._scale(self.low), self._scale(self.high)
        return (self._scale(value) - low) / (high - low)

    def _scale(self, value: float) -> float:
        return math.log10(value) if self._log else value


class Chart:
    """`style` is a class of the page's style sheet, and `tip` shows under the pointer."""

    def __init__(self, x: ChartAxis, y: ChartAxis) -> None:
        self.x, self.y = x, y
        self._parts: list[str] = []
        for tick in x.ticks:
            self.line([(tick, y.low), (tick, y.high)], "grid")
            self._text(self._place((tick, y.low))[0], _HEIGHT - _BOTTOM + 16, f"{tick:g}", "middle")
        for tick in y.ticks:
            self.line([(x.low, tick), (x.high, tick)], "grid")
            self._text(_LEFT - 6, self._place((x.low, tick))[1] + 4, f"{tick:g}", "end")
        self._text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, x.title, "middle")
        self._parts.append('<g transform="rotate(-90)">')
        self._text((_BOTTOM - _HEIGHT - _TOP) / 2, 12, y.title, "middle")
        self._parts.append("</g>")

    def line(self, points: Sequence[Point], style: str, tip: str = "") -> None:
        path = " ".join("{:.1f},{:.1f}".format(*self._place(point)) for point in points)
        self._parts.append(f'<polyline class="{style}" points="{path}">{_tip(tip)}</polyline>')

    def dot(self, point: Point, style: str, tip: str = "") -> None:
        x, y = self._place(point)
        self._parts.append(
            f'<circle class="{style}" cx="{x:.1f}" cy="{y:.1f}" r="3.5">{_tip(tip)}</circle>'
        )

    def label(self, point: Point, text: str) -> None:
        """Text that ends just above a point."""
        x, y = self._place(point)
        self._text(x - 4, y - 4, text, "end")

    def svg(self) -> str:
        name = escape(f"{self.y.title} against {self.x.title}")
        frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}"'
        return f"<svg {frame}>{''.join(self._parts)}</svg>"

    def _place(self, point: Point) -> Point:
        return (
            _LEFT + self.x.fraction(point[0]) * (_WIDTH - _LEFT - _RIGHT),
            _HEIGHT - _BOTTOM - self.y.fraction(point[1]) * (_HEIGHT - _TOP - _BOTTOM),
        )

    def _text(self, x: float, y: float, text: str, anchor: str) -> None:
        self._parts.append(
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
        )


def _tip(text: str) -> str:
    return f"<title>{escape(text)}</title>" if text else ""
