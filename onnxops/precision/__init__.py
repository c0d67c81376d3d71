"""Rewrites of a half-precision graph, which decide where its values are rounded."""
