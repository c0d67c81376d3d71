"""The primitives on each kind of tensor. Importing a kind's module registers it."""
