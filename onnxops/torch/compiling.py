"""A Module as a custom op, which torch.compile takes into its graph."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import NodeError, OnnxError, UnsupportedError
from ..model import Model
from ..parse.dtypes import BY_NAME
from ..parse.graph import Value, ValueInfo
from ..runtime.replay import Bound
from ..shapes.size_program import evaluate
from .gradients import backward
from .tensors import device_of, to_torch, torch_dtype

# By a token that no other process has used, since torch's caches on disk keep the shapes that they were told.
MODULES: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
Dims = tuple[int | torch.SymInt, ...]


def input_names(model: Model) -> list[str]:
    return [*model.inputs, *(info.name for info in model._instance.shared.definition.overridable)]


def _outputs(module: Any) -> dict[str, ValueInfo]:
    """An inner value has no declared type."""
    interface = module.model._instance.interface
    return {info.name: info for info in interface.select(interface.names(module.outputs)).outputs}


def has_only_tensors(module: Any) -> bool:
    return all(
        info.kind == "tensor" and not info.optional and (info.dtype is None or torch_dtype(info.dtype))
        for info in (*module.model.inputs.values(), *_outputs(module).values())
    )


@torch.compiler.assume_constant_result
def may_draw(token: str) -> bool:
    shared = MODULES[token].model._instance.shared
    return any(shared.operators[node].random for node in shared.definition.graph.all_nodes())


def _by_name(token: str, values: Sequence[Value], places: Sequence[int]) -> tuple[Model, dict[str, Value]]:
    names = input_names(model := MODULES[token].model)
    return model, {names[place]: value for place, value in zip(places, values)}


@torch.library.custom_op("onnxops::run", mutates_args=())
def run(tensors: list[Tensor], places: list[int], token: str, nonce: Tensor | None) -> list[Tensor]:
    """The outputs, and then the version of the weights. `places` are among the `input_names`. A random `nonce` keeps
    torch from merging two calls that draw numbers."""
    model, inputs = _by_name(token, tensors, places)
    version, device = _version(model), device_of(tensors)
    results = model.arrays(inputs, outputs=MODULES[token].outputs)
    return [*(to_torch(value, device) for value in results.values()), torch.tensor(version, device="cpu")]


def _version(model: Model) -> int:
    model._instance.open()
    return model._instance.updates


@run.register_fake
def _shapes(tensors: list[Tensor], places: list[int], token: str, nonce: Tensor | None) -> list[Tensor]:
    """Exact, if one plan serves all calls like this one. Otherwise a size that the model leaves open is unknown."""
    model, inputs = _by_name(token, tensors, places)
    instance, call = model._instance, model._instance.new_call()
    samples = {name: np.zeros([_hint(n) for n in x.shape], BY_NAME[str(x.dtype)[6:]]) for name, x in inputs.items()}
    feeds = instance.interface.check(samples, names := instance.interface.names(MODULES[token].outputs))
    instance.open()
    bound = instance.options.jit and instance.record(call, instance.one_plan, feeds, feeds, names)
    if bound and all(isinstance(n, int) or n.node.has_hint() for x in tensors for n in x.shape):
        outputs = _planned(bound, inputs, feeds)
    else:
        outputs = _declared(model, feeds, _outputs(MODULES[token]))
    results = [tensors[0].new_empty(outputs[name][0], dtype=torch_dtype(outputs[name][1])) for name in names]
    return [*results, tensors[0].new_empty((), dtype=torch.int64, device="cpu")]


def _hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint if size.node.has_hint() else 2


def _planned(bound: Bound, inputs: dict[str, Tensor], feeds: dict[str, Value]) -> dict[str, tuple[Dims, np.dtype]]:
    plan = bound.plan
    variables = [size for name in bound.linked.reads for size in inputs[name].shape]
    sizes = evaluate(plan.table.size_program, variables, {at for one in plan.results for at in one.dims}, torch.sym_max)
    found = {name: (tuple(x.shape), feeds[name].dtype) for name, x in inputs.items()}
    found |= {result.name: (tuple(sizes[at] for at in result.dims), result.dtype) for result in plan.results}
    found |= {name: (array.shape, array.dtype) for name, array in bound.linked.loads.items()}
    return found | {name: found[source] for name, source in plan.renames.items()}


def _declared(model: Model, feeds: dict[str, Value], outputs: dict[str, ValueInfo]) -> dict[str, tuple[Dims, np.dtype]]:
    tried: dict[str, Value] = {}
    if any(info.shape is None or info.dtype is None for info in outputs.values()):
        with suppress(NodeError):
            tried = model.clone().arrays(feeds, outputs=list(outputs))  # a clone leaves the model's draws alone
    found = {}
    for name, info in outputs.items():
        shape = (None,) * tried[name].ndim if info.shape is None and name in tried else info.shape
        if shape is None or (dtype := tried[name].dtype if name in tried else info.dtype) is None:
            raise UnsupportedError(
                f"torch.compile needs the rank and type of output {name!r}: declare them in the model"
            )
        unknown = torch.library.get_ctx().new_dynamic_size
        found[name] = tuple(size if isinstance(size, int) else unknown() for size in shape), dtype
    return found


@torch.library.custom_op("onnxops::gradients", mutates_args=())
def gradients(
    tensors: list[Tensor], places: list[int], token: str, seeds: list[Tensor | None], wanted: list[int], version: Tensor
) -> list[Tensor]:
    """Of the `tensors` at the positions in `wanted`, by walking the model again."""
    model, inputs = _by_name(token, tensors, places)
    model._instance.refuse_unpad("a gradient")
    if int(version) != _version(model):
        raise OnnxError("the model's weights have changed since the call whose gradient this is")
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):  # off in an op
        sources = [x.detach().requires_grad_(at in wanted) for at, x in enumerate(tensors)]
        found = backward(model._instance.open(), dict(zip(inputs, sources)), MODULES[token].outputs, seeds)
    results = [tensors[at].new_zeros(tensors[at].shape) for at in wanted]
    return [zeros if found[at] is None else zeros.copy_(found[at]) for zeros, at in zip(results, wanted)]


@gradients.register_fake
def _like_inputs(
    tensors: list[Tensor], places: list[int], token: str, seeds: object, wanted: list[int], version: Tensor
) -> list[Tensor]:
    return [tensors[at].new_empty(tensors[at].shape) for at in wanted]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.places, ctx.token, _ = inputs
    ctx.wanted = [at for at, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(*tensors, output[-1])


def _backward(ctx: Any, seeds: list[Tensor | None]) -> tuple[object, ...]:
    floats = [seed if seed is not None and seed.is_floating_point() else None for seed in seeds]
    *tensors, version = ctx.saved_tensors
    found = dict(zip(ctx.wanted, gradients(tensors, ctx.places, ctx.token, floats, ctx.wanted, version)))
    return [found.get(at) for at in range(len(ctx.places))], None, None, None


run.register_autograd(_backward, setup_context=_remember)
