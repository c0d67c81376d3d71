"""Macros with which each C kernel can be built on its own."""

DEFINES = {
    "blocks": {"BITS": 4},
    "rounded_blocks": {"PLANES": 2, "DOT": 0, "SIGNED_DOT": 0},
    "integer_depthwise": {"DOT": 0, "SIGNED_DOT": 0, "TERMS": 1},
    "forest": {"T": "float", "KEY": "u32"},
    "search": {"T": "float"},
    "pool": {"ELEMENT": "float", "FLOATS": 1, "SUMS": 0, "START": "-INF"},
    "reduce": {"T": "float", "WIDE": "double", "NEUTRAL": 0, "COMBINE(a, b)": "((a) + (b))"},
    "winograd": {"HIGH": 6, "WIDE": 6, "ROOTS": "0.5, 2"},
    "conv": {"WEIGHT": "half"},
    "scatter": {"T": "float", "COMBINE(a, b)": "(b)"},
    "sliding": {"ACROSS": 7, "STRIDE": 2, "PLACES": 8},
}
