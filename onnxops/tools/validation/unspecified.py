"""The elements that a schema leaves unspecified, and in which two right answers may differ."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...ops import equations_of
from ...parse.graph import Definition, Value
from ...shapes.sizes import Sizes


def mask_unspecified(
    definition: Definition, inputs: Mapping[str, Value], values: Mapping[str, Value]
) -> dict[str, Value]:
    """`values`, with a mask that `compare` obeys over the rows of windowed caches that hold no token."""
    nodes = [node for node in definition.graph.nodes if node.attrs.get("sliding_window_cache")]
    results = dict(values)
    if not nodes:
        return results
    sizes = Sizes(equations := equations_of(definition))
    sizes.assume_shapes(definition.graph.inputs, {name: getattr(value, "shape", ()) for name, value in inputs.items()})
    sizes.solve()
    for node in nodes:
        name = node.inputs[5]  # each batch entry's last index. If it is not at hand, none is taken to be padded.
        last = {**inputs, **values}.get(name, sizes[equations.elements.get(name)])
        for output in filter(values.__contains__, node.outputs[1:3] if last is not None else ()):
            cache, count = values[output], np.asarray(last).reshape(-1, 1, 1, 1) + 1
            capacity = cache.shape[2]
            group = max(capacity - node.attrs["local_window_size"] + 1, 1)  # so many rows are evicted at once
            held = count + np.minimum(capacity - count, 0) // group * group
            results[output] = np.ma.array(
                cache, mask=np.broadcast_to(np.arange(capacity)[:, None] >= held, cache.shape)
            )
    return results
