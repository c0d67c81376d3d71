"""The evaluators that compute real values: with numpy, and with tinygrad."""
