"""A model as plain data, and the parser that makes it. `model.py` has `parse`."""
