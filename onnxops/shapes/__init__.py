"""Sizes that are symbols, and what a graph demands of the sizes of its inputs."""
