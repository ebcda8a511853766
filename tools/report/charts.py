"""Charts as SVG. Their colours are the page's own, so that they follow its light or dark scheme."""

import math
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 46, 340, 22, 178  # of the plot, in a picture of 360 × 214
BAR_HEIGHT = 28
DASHES = ("6 3", "2 3", "9 3 2 3", "1 5")


@dataclass
class Series:
    label: str
    points: list[Point]
    colour: int  # one of the page's six; a baseline has −1, and is grey
    style: str = "line"  # or dots, or dashed


def thinned(points: list[Point], buckets: int = 150) -> list[Point]:
    """The lowest and the highest point of each stretch, so that no spike is lost, and both ends."""
    size = math.ceil(len(points) / buckets) or 1
    kept = {*points[:1], *points[-1:]}
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers that span this range."""
    rough = max((high - low) / 5 or abs(high) / 5 or 1, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def logarithmic_ticks(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if last - first > 2:
        return [10.0**power for power in ticks(first, last, least_step=1)]
    values = [factor * 10.0**power for power in range(first, last + 1) for factor in (1, 2, 5)]
    below = max(1, sum(value <= low for value in values))  # a logarithm can round up to the next power
    return values[below - 1 : sum(value < high for value in values) + 1]


def short(value: float) -> str:
    for size, letter in ((1e9, ""), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e6 if letter == 'M' else 1e3):.4g}{letter}" if letter else f"{value:.0e}"
    return f"{value:.4g}"


def stroke(series: Series, number: int) -> str:
    dashes = f' stroke-dasharray="{DASHES[number % len(DASHES)]}"' if series.style == "dashed" else ""
    return f'class="{"baseline" if series.colour < 0 else f"colour{series.colour % 6}"} {series.style}"{dashes}'


def chart(title: str, meaning: str, x_label: str, y_label: str, every: list[Series], logarithmic: bool = False) -> str:
    """Nothing, unless more than a baseline has two points."""
    every = [series for series in every if series.points]
    if not any(len(series.points) > 1 for series in every if series.colour >= 0):
        return ""
    xs, ys = zip(*(point for series in every for point in series.points))
    logarithmic = logarithmic and min(ys) > 0 and max(ys) > 4 * min(ys)
    last_x = max(*xs, 1)
    x_ticks = ticks(0, last_x, least_step=1)
    y_ticks = logarithmic_ticks(min(ys), max(ys)) if logarithmic else ticks(min(ys), max(ys))
    scale = math.log if logarithmic else float

    def across(x: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * x / last_x:.1f}"

    def down(y: float) -> str:
        share = (scale(y) - scale(y_ticks[0])) / (scale(y_ticks[-1]) - scale(y_ticks[0]))
        return f"{BOTTOM - (BOTTOM - TOP) * share:.1f}"

    parts = [f'<text x="2" y="11">{escape(y_label)}{", logarithmic" * logarithmic}</text>']
    parts.append(f'<text x="{(LEFT + RIGHT) / 2}" y="210" text-anchor="middle">{escape(x_label)}</text>')
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {down(y)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 5}" y="{down(y)}" dy="4" text-anchor="end">{short(y)}</text>')
    for x in (x for x in x_ticks if x <= last_x):
        parts.append(f'<path class="grid" d="M{across(x)} {BOTTOM}v5"/>')
        parts.append(f'<text x="{across(x)}" y="{BOTTOM + 17}" text-anchor="middle">{short(x)}</text>')

    legend = []
    for number, series in enumerate(every):
        points = thinned(series.points)
        look = stroke(series, sum(other.style == "dashed" for other in every[:number]))
        has_dots = series.style == "dots" or len(points) == 1
        dots = "".join(f'<circle cx="{across(x)}" cy="{down(y)}" r="3"/>' for x, y in points) if has_dots else ""
        parts.append(
            f'<g {look}><polyline points="{" ".join(f"{across(x)},{down(y)}" for x, y in points)}"/>{dots}</g>'
        )
        dot = '<circle cx="12" cy="5" r="3"/>' if has_dots else ""
        legend.append(
            f'<li><svg viewBox="0 0 24 10"><g {look}><path d="M0 5H24"/>{dot}</g></svg>{escape(series.label)}'
        )
    picture = f'<svg viewBox="0 0 360 214" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    caption = f"<figcaption>{escape(meaning)}</figcaption>"
    return f'<figure class="chart"><h4>{escape(title)}</h4>{picture}<ul>{"".join(legend)}</ul>{caption}</figure>'


def interval_chart(title: str, bars: list[tuple[str, float, float, float, int]], span: Point | None = None) -> str:
    """Each bar is a label, an interval's low end, its estimate, its high end, and a colour."""
    x_ticks = ticks(*span or (min(bar[1] for bar in bars), max(bar[3] for bar in bars)))
    bottom = BAR_HEIGHT * len(bars) + 4

    def across(x: float) -> str:
        return f"{12 + (RIGHT - 12) * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]):.1f}"

    parts = []
    for x in x_ticks:
        parts.append(f'<path class="grid" d="M{across(x)} 0V{bottom}"/>')
        parts.append(f'<text x="{across(x)}" y="{bottom + 13}" text-anchor="middle">{short(x)}</text>')
    for row, (label, low, middle, high, colour) in enumerate(bars, 1):
        y = BAR_HEIGHT * row - 6
        parts.append(f'<text x="14" y="{y - 8}">{escape(label if len(label) < 56 else "…" + label[-54:])}</text>')
        line = f'<path d="M{across(low)} {y}H{across(high)}"/>'
        parts.append(f'<g class="colour{colour}">{line}<circle cx="{across(middle)}" cy="{y}" r="3"/></g>')
    picture = f'<svg viewBox="0 0 360 {bottom + 18}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f'<figure class="chart intervals"><h4>{escape(title)}</h4>{picture}</figure>'
