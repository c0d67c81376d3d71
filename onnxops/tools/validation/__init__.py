"""Checks a model against an oracle. `verdict.py` holds `validate`."""
