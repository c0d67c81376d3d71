"""`validate`: compares a model's results with an oracle's, and on a mismatch finds the first node that differs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...arguments.inputs import check_inputs
from ...errors import InputError, NodeError, OnnxError, UnsupportedError
from ...loading import load
from ...model import Model
from ...parse.graph import Definition, Value
from ...system.source import Source, cache_root, resolve
from . import datasets, peers, protos
from .blame import Labels, Search
from .comparison import Tolerance, compare_outputs, mask_unspecified, tolerance_for
from .datasets import DataSet
from .hazards import find_hazard, walk_in_numpy
from .layers.judging import compare_layers, is_module
from .pieces import Cutter, Values
from .result import Check, Finding, Layer, Validation

ORACLES = ("onnxruntime", "torch", "none")
_WALK = "the walk"


def validate(
    source: object,
    inputs: object = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    against: object = None,
    dims: Mapping[str, int] | None = None,
    **load_options: Any,
) -> Validation:
    """Checks a model, or a test folder, against its stored outputs, another runtime, or the model that it came from.
    Inputs that are not given are made up. docs/cli.md has the rest."""
    validator = Validator(source, rtol, atol, against, load_options)
    given = None if inputs is None else DataSet("given inputs", check_inputs(validator.definition, inputs, needed=()))
    return validator.check(given, dims)


class Validator:
    def __init__(
        self, source: object, rtol: float | None, atol: float | None, against: object, options: dict[str, Any]
    ) -> None:
        is_oracle = against is None or isinstance(against, str) and against in ORACLES
        self._folder, self._against, self._options = source, str(against or "") if is_oracle else "", options
        self._reference = None if is_oracle else _open_reference(against, options)
        if not isinstance(source, Model):
            self._source = resolve(source, cache_root(options.get("cache")))
            self.model = load(self._source, **options)
        elif is_oracle or options:
            raise InputError("validate takes a Model only with a reference in `against`, and without load's options")
        else:
            self.model = source
        if self.model._instance.unpadder:
            raise InputError("validate takes no unpad: the reference would differ at every padded position")
        self._compared = self.model  # with the reference
        if is_oracle and options.get("precision") == "int8":  # an oracle checks the floats, and those the 8 bits
            self._options = options = {**options, "precision": None}
            self._reference = self.model = load(self._source, **options)
        written = self._load(precision=None) if options.get("precision") == "float32" else self.model
        self._cutter = Cutter(self.model, written._instance.definition)
        self.definition: Definition = self._cutter.definition
        self._tolerance = tolerance_for(source, rtol, atol, options.get("precision"), self.definition)
        # A folder's loose bounds allow for drift over the whole model, and would hide one node's fault.
        self._own_tolerance = Tolerance(rtol, atol, precision=options.get("precision"))
        if self._against == "none" and options.get("precision") in ("float16", "bfloat16"):
            self._tolerance = self._own_tolerance  # a folder's bounds are for the model's own types
        self._peer: peers.Peer | None = None
        self._checks: list[Check] = []
        self._layers: tuple[Layer, ...] = ()
        self._notes: list[str] = []
        self.on_node: Callable[[], None] = lambda: None  # called after each node that a search has checked

    def _load(self, **changes: object) -> Model:
        options: dict[str, Any] = {**self._options, "jit": False, **changes}
        return load(self._source, **options)

    def check(self, given: DataSet | None, dims: Mapping[str, int] | None) -> Validation:
        """Stops at the first data set that fails."""
        stored = [] if given or dims else datasets.data_sets_in(self._folder)
        read = (datasets.read_data_set(folder, self.definition) for folder in stored)
        for data in read if stored else [given or DataSet("made-up inputs", {})]:
            made_up, data = not data.inputs, data.completed(self.definition, dims, self._options.get("seed") or 0)
            finding = self._check(data) if self._reference is None or self._against else None
            if finding := finding or self._check_layers(data, made_up):
                break
        checks, notes = tuple(self._checks), tuple(dict.fromkeys(self._notes))
        if not finding:
            return Validation(True, checks=checks, notes=notes, layers=self._layers)
        save = finding.case and partial(protos.save_test, self.definition, finding.case)
        return Validation(False, finding.kind, finding.reason, finding.nodes, checks, notes, self._layers, save or None)

    def _check_layers(self, data: DataSet, made_up: bool) -> Finding | None:
        """The layers that are kept are those of the first data set, unless a later one fails."""
        if self._reference is None:
            return None
        result = compare_layers(
            self._compared, self._reference, data.inputs, self._own_tolerance, made_up, self.on_node
        )
        oracle = "the float model" if self._reference is self.model else "the reference"
        self._checks += [Check(data.name, name, oracle, one) for name, one in result.differences.items()]
        self._notes += result.notes
        if result.finding or not self._layers:
            self._layers = result.layers
        return result.finding

    def _check(self, data: DataSet) -> Finding | None:
        got: Values | NodeError
        try:
            got = self.model.arrays(data.inputs)
        except NodeError as error:
            got = error
        groups = self._groups()
        oracle, expected = self._expected(data)
        expected = mask_unspecified(self.definition, data.inputs, expected)
        if not expected:
            return self._without_oracle(data, got, groups)
        values = None
        if not self._matches(got, expected) and (draws := self._draws()) and (values := self._ask_peer(data.inputs)):
            self._notes.append(f"The model draws random numbers, so it was given those of {self._peer_name}.")
            fed = {**data.inputs, **{name: values[name] for name in draws if name in values}}
            oracle, expected = self._peer_name, {name: values[name] for name in expected}
            computed = [name for name in expected if name not in fed]
            with suppress(NodeError):
                got = fed | self._cutter.run(self._cutter.cut(computed, fed), self.model._instance.options.jit)
        if self._record(data, oracle, got, expected):
            return None
        if values := values or self._ask_peer(data.inputs):
            if oracle != self._peer_name and self._matches(got, {name: values[name] for name in expected}):
                return Finding("mismatch", f"the results match those of {self._peer_name}, and not the stored ones")
            return self._blame(data, values, self._peer_name, got, groups)
        if values := self._ask_walk(data.inputs, expected):
            return self._blame(data, values, _WALK, got, groups)
        unexplained = Finding("mismatch", "the results differ, and naming the node takes an oracle for inner values")
        return find_hazard(self.model._instance, data.inputs, self.on_node) or unexplained

    def _without_oracle(self, data: DataSet, got: Values | NodeError, groups: list[Labels]) -> Finding | None:
        """Neither path is the truth here, so rounding that adds up between them is no fault."""
        instance = self.model._instance
        sought = "NaN, Inf and float16's range" if instance.options.precision == "float16" else "NaN and Inf"
        self._notes.append(f"With no oracle, it looked for {sought}, and compared the two paths.")
        hazard = find_hazard(instance, data.inputs, self.on_node)
        if hazard or self._draws() and not isinstance(got, NodeError):
            return hazard
        expected = walk_in_numpy(instance, data.inputs, list(self.model.outputs))
        if self._record(data, _WALK, got, mask_unspecified(self.definition, data.inputs, expected)):
            return None
        finding = self._blame(data, self._all_values(self.model, data.inputs), _WALK, got, groups)
        if finding.kind != "drift":
            return finding
        self._checks = [replace(one, difference=replace(one.difference, problem="")) for one in self._checks]
        self._notes.append(f"The paths differ, but {finding.reason}.")
        return None

    def _all_values(self, model: Model, inputs: Values) -> dict[str, Value]:
        names = [name for node in self._cutter.nodes for name in self._cutter.results(node)]
        return {**inputs, **walk_in_numpy(model._instance, inputs, names)}

    def _blame(
        self, data: DataSet, values: Values, oracle: str, got: Values | NodeError, groups: list[Labels]
    ) -> Finding:
        search = Search(self._cutter, values, oracle, self._own_tolerance, self.on_node)
        if finding := search.faulty_node() or search.faulty_kernel(groups):
            return finding
        if isinstance(got, NodeError):
            return Finding("error", str(got))
        return search.divergence(groups, data.inputs, self._tolerance)

    def _groups(self) -> list[Labels]:
        """The nodes of each kernel and each host step, in the order in which they run."""
        plans = last.plans if (last := self.model._instance.last) else self.model._instance.shared.code.plans()
        groups: list[Labels] = []
        for plan in plans:
            groups += [kernel.nodes for kernel in plan.kernels]
            groups += [step.node.fused or (step.node.label,) for step in plan.host]
        return list(dict.fromkeys(groups))

    def _draws(self) -> list[str]:
        return [name for node in self._cutter.nodes if self._cutter.is_random(node) for name in node.outputs]

    def _matches(self, got: Values | NodeError, expected: Values) -> bool:
        return not isinstance(got, NodeError) and all(
            difference.ok for difference in compare_outputs(got, expected, self._tolerance).values()
        )

    def _record(self, data: DataSet, oracle: str, got: Values | NodeError, expected: Values) -> bool:
        if isinstance(got, NodeError):
            return False
        differences = compare_outputs(got, expected, self._tolerance)
        self._checks += [Check(data.name, name, oracle, difference) for name, difference in differences.items()]
        return all(difference.ok for difference in differences.values())

    @property
    def _peer_name(self) -> str:
        return self._against or "onnxruntime"

    def _open_peer(self, source: Source) -> peers.Peer:
        return peers.open_peer(self._peer_name, source, self._options.get("threads"), as_written=True)

    def _expected(self, data: DataSet) -> tuple[str, Values]:
        if self._against == "none":
            return "", {}
        if data.outputs and not self._against:
            return "stored outputs", data.outputs
        try:
            self._peer = self._peer or self._open_peer(self._source)
            return self._peer_name, self._peer(data.inputs)
        except peers.PeerError as error:
            if self._against:
                raise
            self._notes.append(f"Note: {error}")
            return "", {}

    def _ask_peer(self, inputs: Values) -> dict[str, Value] | None:
        """All the values that the other runtime computes."""
        try:
            exposed = protos.with_outputs(self._source, self._cutter.graph.last_use)
            return {**inputs, **mask_unspecified(self.definition, inputs, self._open_peer(exposed)(inputs))}
        except peers.PeerError as error:
            self._notes.append(f"Note: {error}")
            return None

    def _ask_walk(self, inputs: Values, expected: Values) -> dict[str, Value] | None:
        """The plain walk serves as the oracle for inner values, if its outputs are right."""
        try:
            plain = self._load(ops=None, precision=None, device="CPU")
        except UnsupportedError:
            plain = self._load(precision=None, device="CPU")
        with suppress(NodeError):
            if self._matches(values := self._all_values(plain, inputs), expected):
                return values
        return None


def _open_reference(against: object, options: Mapping[str, Any]) -> object:
    """It is loaded as it is written, on the CPU, with the user's ops only if it needs them."""
    if isinstance(against, Model) or is_module(against):
        return against
    if isinstance(against, str) and "://" not in against and not os.path.exists(against):
        raise InputError(f"against must be a model or one of {', '.join(map(repr, ORACLES))}, got {against!r}")
    shared = {key: value for key, value in options.items() if key in ("threads", "cache", "seed")}
    try:
        source = resolve(against, cache_root(options.get("cache")))
        with suppress(UnsupportedError):
            return load(source, device="CPU", **shared)
        return load(source, device="CPU", ops=options.get("ops"), **shared)
    except OnnxError as error:
        raise type(error)(f"cannot load the reference in `against`: {error}") from None
