"""Compares a model with the model that it came from, layer by layer. `judging.py` holds the steps."""
