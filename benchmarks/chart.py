"""Draws the headline ratios as an SVG bar chart."""

from __future__ import annotations

from html import escape
from statistics import geometric_mean

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 290, 680, 84, 36
# The chart has its own background, since a page's theme need not be the one that the browser reports.
STYLE = """
svg { --paper: #ffffff; --ink: #1f2328; --bar: #79b8ff; font: 14px sans-serif; fill: var(--ink) }
@media (prefers-color-scheme: dark) { svg { --paper: #0d1117; --ink: #e6edf3; --bar: #1f6feb } }
.paper { fill: var(--paper) } .bar { fill: var(--bar) } line { stroke: var(--ink); stroke-dasharray: 4 }
.bold { font-weight: bold } .note { font-size: 12px } .middle { text-anchor: middle } .end { text-anchor: end }
"""


def draw(ratios: dict[str, list[float]], machine: str) -> str:
    """A bar for the geometric mean of each list, and a dot for each of its models."""
    scale = (RIGHT - LEFT) / max(1, *map(max, ratios.values()))
    bottom, even = TOP + ROW * len(ratios), LEFT + scale
    parts = [
        f"<style>{STYLE}</style>",
        '<rect class="paper" width="100%" height="100%" rx="6"/>',
        _text(16, 28, "onnxops / onnxruntime: lower is better", "bold"),
        _text(16, 48, "A dot is one model, and a bar is their geometric mean.", "note"),
        _text(even, TOP - 10, "onnxruntime = 1", "note middle"),
        _text(WIDTH - 16, TOP - 10, "mean", "note end"),
        _text(16, bottom + 24, machine, "note"),
    ]
    for row, (label, values) in enumerate(ratios.items()):
        y, mean = TOP + ROW * row + ROW // 2, geometric_mean(values)
        parts += [
            _text(16, y + 5, label),
            f'<rect class="bar" x="{LEFT}" y="{y - 11}" width="{mean * scale:.1f}" height="22"/>',
            *(f'<circle cx="{LEFT + value * scale:.1f}" cy="{y}" r="2.5"/>' for value in values),
            _text(WIDTH - 16, y + 5, f"{mean:.2f}", "bold end"),
        ]
    parts.append(f'<line x1="{even:.1f}" x2="{even:.1f}" y1="{TOP - 4}" y2="{bottom + 4}"/>')
    root = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 40}">'
    return "\n".join([root, *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y}">{escape(words)}</text>'
