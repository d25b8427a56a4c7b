"""A cumulative plot of timings, as SVG.

It has no background, and only colours that can be read on both a light and a dark page.
"""

import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from skerry_stack.bench.results import Timing

_WIDTH, _HEIGHT = 720, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 690, 58, 280
_INK = "#7d8590"
# Dashes tell the lines apart where colours do not.
_LINES = ((_INK, "2 3"), ("#1f8fe0", "none"), ("#d9730d", "7 3"))


def draw(timings: Sequence[Timing], title: str, caption: str) -> str:
    samples_ms = [ms for timing in timings for ms in timing.samples_ms]
    ticks_ms = ticks(min(samples_ms), max(samples_ms))

    def x(ms: float) -> float:
        along = math.log(ms / ticks_ms[0]) / math.log(ticks_ms[-1] / ticks_ms[0])
        return round(_LEFT + along * (_RIGHT - _LEFT), 1)

    def y(fraction: float) -> float:
        return round(_BOTTOM - fraction * (_BOTTOM - _TOP), 1)

    def elements() -> Iterator[str]:
        yield f"<title>{escape(title)}</title>"
        yield _text(_LEFT, 18, title, 'font-size="14" font-weight="bold"')
        grid = f'stroke="{_INK}" stroke-opacity="0.3"'
        for ms in ticks_ms:
            yield f'<path d="M{x(ms)} {_TOP}V{_BOTTOM}" {grid}/>'
            yield _text(x(ms), _BOTTOM + 18, f"{ms:g} ms", 'text-anchor="middle"')
        for fraction in (0, 0.5, 0.9, 1):
            yield f'<path d="M{_LEFT} {y(fraction)}H{_RIGHT}" {grid}/>'
            yield _text(_LEFT - 8, y(fraction) + 4, f"{fraction:.0%}", 'text-anchor="end"')
        for place, (timing, (colour, dashes)) in enumerate(zip(timings, _LINES, strict=True)):
            line = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
            ordered = sorted(timing.samples_ms)
            steps = (f"H{x(ms)}V{y(n / len(ordered))}" for n, ms in enumerate(ordered, start=1))
            yield f'<path d="M{x(ordered[0])} {_BOTTOM}{"".join(steps)}" {line}/>'
            left = _LEFT + place * (_RIGHT - _LEFT) // len(_LINES)
            yield f'<path d="M{left} 38h24" {line}/>'
            yield _text(left + 30, 42, f"{timing.name}: p50 {timing.p50:.0f} ms")
        yield _text(_LEFT, _HEIGHT - 14, caption)

    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
            f'width="{_WIDTH}" height="{_HEIGHT}" role="img" font-family="sans-serif" '
            f'font-size="12" fill="{_INK}">',
            *elements(),
            "</svg>\n",
        )
    )


def ticks(lowest: float, highest: float) -> list[float]:
    """Of 1, 2, 5, 10, 20 and so on: from the last below `lowest` to the first above `highest`."""
    powers = range(math.floor(math.log10(lowest)) - 1, math.floor(math.log10(highest)) + 2)
    ladder = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
    first, last = max(t for t in ladder if t < lowest), min(t for t in ladder if t > highest)
    return [tick for tick in ladder if first <= tick <= last]


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}"{attributes and " "}{attributes}>{escape(text)}</text>'
