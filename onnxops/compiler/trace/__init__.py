"""Runs a graph on symbolic shapes, which gives steps: element-wise maps and kernel calls."""
