"""A model as data, what an op is, and the walk that runs one node after another. It needs no engine."""
