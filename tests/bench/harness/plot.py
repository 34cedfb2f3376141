"""Start delays beside the peers', as an SVG whose colours suit light and dark pages."""

import math
from statistics import median

from tests.bench.guest.figures import p99, percentile
from tests.bench.harness.table import number

PANELS = {
    "one": ("One job", "median", median),
    "crowd": ("200 jobs on one tick", "p99", p99),
    "python": ("A Python task's first line", "median", median),
}
NAMES = {"ngnd": "ngnd", "timers": "systemd timers", "APScheduler": "APScheduler"}
WIDTH, LEFT, RIGHT, STEP = 730, 130, 585, 24
MOST_DOTS = 100
INK, OURS = "#777d86", "#2f81f7"


def text(x, y, words, anchor="start", colour=INK, bold=False):
    weight = ' font-weight="600"' * bold
    return (
        f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}"{weight}>{words}</text>'
    )


def stroke(x, top, bottom, colour, style):
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" {style}/>'


def strip(y, who, delays, place, word, summary):
    colour, dots = OURS if who == "ngnd" else INK, min(len(delays), MOST_DOTS)
    yield text(LEFT - 12, y + 4, NAMES[who], "end", colour, who == "ngnd")
    yield f'<g fill="{colour}" opacity=".7">'
    for n in range(dots):
        x = place(percentile(delays, (n + 0.5) / dots))
        yield f'<circle cx="{x:.1f}" cy="{y + n * 7 % 11 - 5}" r="2"/>'
    yield "</g>"
    yield stroke(place(summary(delays)), y - 9, y + 9, colour, 'stroke-width="2"')
    label = f"{word} {number(summary(delays))} ms"
    yield text(WIDTH - 6, y + 4, label, "end", colour, who == "ngnd")


def svg(samples):
    """`samples` has, for some of PANELS, each scheduler's delays in milliseconds."""
    every = [delay for row in samples.values() for delays in row.values() for delay in delays]
    low, high = math.floor(math.log10(min(every))), math.floor(math.log10(max(every))) + 1

    def place(delay):
        return LEFT + (math.log10(delay) - low) / (high - low) * (RIGHT - LEFT)

    parts, y = [], 0
    for row, (title, word, summary) in PANELS.items():
        if row not in samples:
            continue
        y += STEP
        parts.append(text(6, y, title, bold=True))
        for power in range(low, high + 1):
            bottom = y + STEP * len(samples[row]) + 12
            parts.append(stroke(place(10**power), y + 10, bottom, INK, 'opacity=".3"'))
        for who, delays in samples[row].items():
            y += STEP
            parts += strip(y, who, delays, place, word, summary)
        y += 12
    for power in range(low, high + 1):
        parts.append(text(place(10**power), y + 18, f"{number(10**power)} ms", "middle"))
    caption = "From the tick to the job's start, on a log scale. Further left is sooner."
    parts.append(text((LEFT + RIGHT) / 2, y + 40, caption, "middle"))
    size = f'width="{WIDTH}" height="{y + 50}" viewBox="0 0 {WIDTH} {y + 50}"'
    font = 'font-family="system-ui, sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([head, "<title>Start delay of ngnd and its peers</title>", *parts, "</svg>\n"])
