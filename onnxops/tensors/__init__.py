"""The kinds of tensor. `protocol.py` says what a kind must do, and importing a kind's module registers it."""
