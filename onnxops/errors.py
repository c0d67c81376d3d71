"""Every error that onnxops raises on purpose."""


class OnnxError(RuntimeError):
    """The base of all onnxops errors."""


class ModelError(OnnxError):
    """The file is not a valid model, or is past a stated limit."""


class UnsupportedError(OnnxError, NotImplementedError):
    """The model needs ops or attributes that onnxops lacks. The message lists them all."""


class InputError(OnnxError, ValueError):
    """An input or an argument does not fit the model."""


class NodeError(OnnxError):
    """A node failed on the values that reached it."""


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a name from a model cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
