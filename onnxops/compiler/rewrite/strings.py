"""Strings become integers where they enter a graph, and strings again where they leave it.

All the strings that the graph names make one vocabulary. A string's code is its place there, or -1. Each node that
only moves strings, looks them up or picks labels gets a twin that works on codes, and so compiles. Of the nodes and
their twins, those that nothing needs are then dropped.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ...parse import dtypes
from ...parse.dtypes import INT64, STRING
from ...parse.graph import NEWEST, Graph, Node
from .clean import drop_dead, map_subgraphs
from .facts import Facts

_ML = "ai.onnx.ml"
_MOVERS = {  # the inputs whose elements they move
    ("", "Concat"): slice(None),
    ("", "Where"): slice(1, 3),
    (_ML, "ArrayFeatureExtractor"): slice(1),
    **{
        ("", op): slice(1)
        for op in """Compress Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile
        Transpose Unsqueeze""".split()
    },
}
_MAKERS = {("", "StringConcat"), ("", "StringNormalizer"), ("", "StringSplit"), ("com.microsoft", "Tokenizer")}
# The attribute that lists strings and the one that lists integers: of keys for the input, and of the first output.
_KEYS = {
    (_ML, "LabelEncoder"): ("keys_strings", "keys_int64s"),
    (_ML, "OneHotEncoder"): ("cats_strings", "cats_int64s"),
    ("", "TfIdfVectorizer"): ("pool_strings", "pool_int64s"),
}
_LABELS = {
    (_ML, "LabelEncoder"): ("values_strings", "values_int64s"),
    (_ML, "LinearClassifier"): ("classlabels_strings", "classlabels_ints"),
    (_ML, "SVMClassifier"): ("classlabels_strings", "classlabels_ints"),
    (_ML, "TreeEnsembleClassifier"): ("classlabels_strings", "classlabels_int64s"),
}


def code_strings(graph: Graph, facts: Facts, outermost: bool = True) -> tuple[Graph, int]:
    """Also says how many of the new graph's first nodes turn its inputs into codes, and need no kernel to do so."""
    coder = _Coder(graph, facts, outermost)
    for node in graph.nodes:
        coder.add(map_subgraphs(node, lambda body: code_strings(body, facts, outermost=False)[0]))
    graph = replace(graph, nodes=tuple(coder.nodes))
    return coder.finish(drop_dead(graph)) if coder.coded else (graph, 0)


class _Coder:
    def __init__(self, graph: Graph, facts: Facts, outermost: bool) -> None:
        self.facts, self.outermost, self.nodes = facts, outermost, list[Node]()
        self.suffix = "\0codes" + "".join(name for node in graph.nodes[:1] for name in node.outputs) * (not outermost)
        self.vocabulary: dict[str, int] = {}
        self.inputs = {i.name for i in graph.inputs if outermost and i.kind == "tensor" and i.dtype == STRING}
        self.strings = set(self.inputs)  # the values that are known to be strings, besides constants
        self.early = set(self.inputs)  # those of them that no number from the caller affects
        self.listed: set[str] = set()  # those that hold only strings of the vocabulary
        self.coded: set[str] = set()

    def add(self, node: Node) -> None:
        kind = node.domain, node.op
        if not (node.inputs and node.outputs and self.facts.is_ours(node)):
            self.nodes.append(node)
        elif kind in _MOVERS and all(map(self._is_string, node.inputs[_MOVERS[kind]])):
            self._move(node, node, node.inputs[_MOVERS[kind]])
        elif kind == ("", "Cast") and node.attrs["to"] == dtypes.code_of(STRING) and self._is_string(node.inputs[0]):
            self._move(node, replace(node, op="Identity", attrs={}), node.inputs)
        elif self._needs_only_codes(node):
            self.nodes.append(self._twin(node, node.inputs, ()))
        elif not self._look_up(self._in_newest_form(node)):
            self.nodes.append(node)
            if self.outermost and (kind in _MAKERS or self.facts.dtypes.get(node.outputs[0]) == STRING):
                self._note_strings(node, node.outputs[:1])

    def _is_string(self, name: str) -> bool:
        return name in self.strings or self._constant(name) is not None

    def _is_listed(self, name: str) -> bool:
        return name in self.listed or self._constant(name) is not None

    def _constant(self, name: str) -> np.ndarray | None:
        return self.facts.array(name) if self.facts.dtypes.get(name) == STRING else None

    def _note_strings(self, node: Node, names: Iterable[str]) -> None:
        self.strings.update(names)
        if all(name in self.early or name in self.facts.keys for name in node.reads):
            self.early.update(names)

    def _needs_only_codes(self, node: Node) -> bool:
        if node.domain or node.op not in ("Equal", "Shape", "Size") or not all(map(self._is_string, node.inputs)):
            return False
        return node.op != "Equal" or any(map(self._is_listed, node.inputs))  # two unlisted strings share a code

    def _move(self, node: Node, mover: Node, moved: tuple[str, ...]) -> None:
        self.nodes.append(self._twin(mover, moved, node.outputs))
        if all(map(self._is_listed, moved)):
            self._decode(node, node.outputs)
        else:
            self.nodes.append(node)
            self._note_strings(node, list(filter(None, node.outputs)))

    def _in_newest_form(self, node: Node) -> Node:
        """A mapper as a LabelEncoder whose strings are in lists, if it is known which way it maps."""
        attrs: dict[str, Any] = dict(node.attrs)
        if node.domain != _ML or node.op not in ("CategoryMapper", "LabelEncoder"):
            return node
        if node.op == "LabelEncoder" and node.version > 1:
            for name in [key for key, value in attrs.items() if getattr(value, "dtype", None) == STRING]:
                texts, side = attrs.pop(name).ravel().tolist(), name.removesuffix("_tensor")
                if f"{side}_strings" in attrs or side == "default" and len(texts) != 1:
                    return node
                attrs |= {"default_string": texts[0]} if side == "default" else {f"{side}_strings": texts}
            return replace(node, attrs=attrs)
        texts = attrs.pop("cats_strings" if node.op == "CategoryMapper" else "classes_strings", [])
        numbers = attrs.pop("cats_int64s", list(range(len(texts))))
        if self._is_string(node.inputs[0]):
            attrs |= {"keys_strings": texts, "values_int64s": numbers}
        elif self.facts.dtypes.get(node.inputs[0]) == INT64:
            attrs |= {"keys_int64s": numbers, "values_strings": texts}
        else:
            return node
        return replace(node, op="LabelEncoder", version=NEWEST, attrs=attrs)

    def _look_up(self, node: Node) -> bool:
        """Adds the twin of a node whose attributes list strings, if it is one."""
        kind, attrs = (node.domain, node.op), dict(node.attrs)

        def recode(names: tuple[str, str] | None, least: int = 1) -> bool:
            if not names or len(attrs.get(names[0], ())) < least or attrs.get(names[1]):
                return False
            attrs[names[1]] = self._codes(attrs.pop(names[0]))
            return True

        reads = self._is_string(node.inputs[0]) and recode(_KEYS.get(kind))
        # A linear classifier with one label gives strings that it does not list.
        gives = "default_tensor" not in attrs and recode(_LABELS.get(kind), 1 + (node.op == "LinearClassifier"))
        if gives and node.op == "LabelEncoder":
            (attrs["default_int64"],) = self._codes([attrs.pop("default_string", "_Unused")])
        if reads or gives:
            self.nodes.append(self._twin(replace(node, attrs=attrs), node.inputs[:reads], node.outputs[:gives]))
            self._decode(node, node.outputs[:gives])
        return reads or gives

    def _codes(self, texts: Iterable[str]) -> list[int]:
        return [self.vocabulary.setdefault(text, len(self.vocabulary)) for text in texts]

    def _twin(self, node: Node, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Node:
        """`node`, with codes for these inputs and outputs."""
        for name in inputs:
            if name in self.coded:
                continue
            if (texts := self._constant(name)) is None:
                self.nodes.append(_step(node, "EncodeStrings", name, name + self.suffix))
            else:
                codes = np.array(self._codes(texts.flat), INT64).reshape(texts.shape)
                self.nodes.append(Node("Constant", (), (name + self.suffix,), {"value": codes}, name=node.label))
            self.coded.add(name)
        self.coded.update(outputs)
        return replace(
            node,
            inputs=tuple(name + self.suffix if name in inputs else name for name in node.inputs),
            outputs=tuple(name + self.suffix if name and name in outputs else name for name in node.outputs),
            name=node.label,
        )

    def _decode(self, node: Node, names: Iterable[str]) -> None:
        for name in filter(None, names):
            self.nodes.append(_step(node, "DecodeStrings", name + self.suffix, name))
            self.strings.add(name)
            self.listed.add(name)

    def finish(self, graph: Graph) -> tuple[Graph, int]:
        """Hands out the vocabulary, encodes all the inputs in one step, and moves the early steps to the front."""
        attrs = {"vocabulary": np.array(list(self.vocabulary), STRING)}
        nodes, inputs, early = list[Node](), list[Node](), list[str]()
        for node in graph.nodes:
            source = node.outputs[0].removesuffix(self.suffix) if node.outputs else ""
            if node.op == "Constant" and source in self.coded:
                self.facts.assumed.add(self.facts.keys[source])
            if node.domain == "onnxops" and node.op in ("EncodeStrings", "DecodeStrings"):
                node = replace(node, attrs=attrs)
            encodes = node.op == "EncodeStrings" and node.attrs is attrs
            early += node.outputs if encodes and source in self.early else ()
            (inputs if encodes and source in self.inputs else nodes).append(node)
        if inputs:
            names = [node.inputs[0] for node in inputs]
            nodes.insert(
                0, replace(inputs[0], inputs=tuple(names), outputs=tuple(name + self.suffix for name in names))
            )
        first = replace(graph, nodes=tuple(nodes)).select(early).nodes
        return replace(graph, nodes=(*first, *(node for node in nodes if node not in first))), len(first)


def _step(node: Node, op: str, source: str, result: str) -> Node:
    return Node(op, (source,), (result,), {}, "onnxops", NEWEST, node.label, node.place)
