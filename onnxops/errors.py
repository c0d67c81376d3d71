"""Every error that onnxops raises on purpose."""

import re


class OnnxError(RuntimeError):
    """The base of all onnxops errors."""


class ModelError(OnnxError):
    """The file is not a valid model, or is past a stated limit."""


class NotAModel(ModelError):
    """The bytes are not an ONNX protobuf at all."""


class UnsupportedError(OnnxError, NotImplementedError):
    """The model needs ops or attributes that onnxops lacks. The message lists them all."""


class InputError(OnnxError, ValueError):
    """An input or an argument does not fit the model."""


class NodeError(OnnxError):
    """A node failed on the values that reached it."""

    fault: object = None  # the `runtime.plan.Fault`, if it was a compiled kernel that refused them


class Untraceable(NodeError, UnsupportedError):
    """A node needs a tensor's values, while torch or JAX is tracing the model without them."""


class MissingPackage(OnnxError, ImportError):
    """The work needs a package that is not installed, as in the small install. The message names it."""


class BadIndex(str):
    """The message of a check that an index is in range. If such a check fails, the NodeError's cause is an
    IndexError, whether the check ran in Python or in a kernel."""


class WatcherRaised(BaseException):
    """Carries what a user's `watch` raised past all that would turn it into a NodeError."""


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a name from a model cannot drive a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_secrets(text: str) -> str:
    """A URL, or a text that quotes one, without its login and up to its query. Other text is left as it is."""
    if not (scheme := re.search(r"[a-zA-Z0-9]{2}:/+", text)):  # a URL that was taken for a path has one slash
        return text
    # Where a colon is followed by no port, it starts a password, even one with a slash that was not encoded.
    rest = re.sub(r"(?s)^([^/:\[]*:(?!\d+/).*|[^/?]*)@", "", text[scheme.end() :])
    return text[: scheme.end()] + rest.partition("?")[0]
