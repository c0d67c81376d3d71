"""onnxruntime's exceptions. Each is also the onnxops error that it stands for."""

from __future__ import annotations

from ..errors import InputError, ModelError, NodeError, NotAModel, OnnxError, UnsupportedError

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class _Status(OnnxError):
    """Some clients look for the status code in the message."""

    status = "1 : FAIL"

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.status} : {super().__str__()}"


class Fail(_Status):
    """A run failed, or was terminated."""


class InvalidArgument(_Status, InputError):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(_Status, ModelError):
    status = "3 : NO_SUCHFILE"


class InvalidProtobuf(_Status, ModelError):
    status = "7 : INVALID_PROTOBUF"


class NotImplemented(_Status, UnsupportedError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(_Status, ModelError):
    status = "10 : INVALID_GRAPH"


class ModelLoadCanceled(_Status):
    status = "12 : MODEL_LOAD_CANCELED"


class _NodeFailed(Fail, NodeError):
    pass


class _IndexOutOfRange(InvalidArgument, NodeError):
    pass


# Never raised here, but named in clients' `except` clauses.
DeviceReset, EPFail, EngineError, ModelLoaded, ModelRequiresCompilation, NoModel, NotFound, RuntimeException = (
    type(name, (_Status,), {"__module__": __name__})
    for name in """DeviceReset EPFail EngineError ModelLoaded ModelRequiresCompilation NoModel NotFound
    RuntimeException""".split()
)


def translated(error: OnnxError) -> OnnxError:
    """`error`, in the class that onnxruntime raises for such a fault."""
    kind: type[_Status] = Fail
    if isinstance(error, _Status):
        kind = type(error)
    elif isinstance(error, UnsupportedError):
        kind = NotImplemented
    elif isinstance(error, InputError):
        kind = InvalidArgument
    elif isinstance(error, NodeError):
        kind = _IndexOutOfRange if isinstance(error.__cause__, IndexError) else _NodeFailed
    elif isinstance(error.__cause__, FileNotFoundError):
        kind = NoSuchFile
    elif isinstance(error, ModelError):
        kind = InvalidProtobuf if isinstance(error, NotAModel) else InvalidGraph
    return kind(*error.args).with_traceback(error.__traceback__)
