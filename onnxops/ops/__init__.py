"""The ops, one file a family. Importing this package registers them all."""

from collections.abc import Collection

from ..parse.graph import Definition
from ..registry import Operators as Operators
from ..shapes.equations import Equations
from . import (  # noqa: F401
    activation,
    attention,
    cast,
    control,
    conv,
    einsum,
    experimental,
    filters,
    generate,
    gguf,
    image,
    index,
    linalg,
    linear_attention,
    logic,
    loss,
    math,
    microsoft,
    ml,
    norm,
    packed,
    pad,
    pool,
    quantize,
    random,
    recurrent,
    reduce,
    resize,
    roi,
    sample,
    scatter,
    select,
    sequence,
    shape,
    signal,
    text,
    training,
)


def equations_of(definition: Definition, custom_ops: Collection[str] = ()) -> Equations:
    """What the graph demands of its inputs' sizes. `custom_ops` are the keys of `load`'s `ops`, which have no rules."""
    find = Operators(dict.fromkeys(custom_ops, shape.identity)).find
    return Equations(definition, lambda node: getattr(find(node.domain, node.op, node.version), "shape", None))


def body_shapes(definition: Definition, custom_ops: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
    """The fixed shapes among the outputs of loops' bodies."""
    equations = equations_of(definition, custom_ops)
    bodies = [node.graphs["body"] for node in definition.graph.all_nodes() if "body" in node.graphs]
    return {name: shape for body in reversed(bodies) for name, shape in equations.fixed_shapes(body).items()}
