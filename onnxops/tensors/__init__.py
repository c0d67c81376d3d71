"""The primitives of each kind of tensor. Importing a kind's module registers it."""

from . import arrays as arrays  # every path computes some values on the host
