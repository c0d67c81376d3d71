"""Runs the node, simple and light real-model suites of the installed onnx package through onnxops.backend, and the node
suite through `convert` for torch and for JAX."""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from support import DEVICE, PATHS, assert_same, frameworks
from support.older import OLD_ONNX

from devtools.workers import run_jobs
from onnxops import backend
from onnxops.parse.files import Files
from onnxops.parse.tensors import read_tensor
from onnxops.system import limits
from onnxops.system.source import Source

SUITES = ("node", "simple", "real")
FRAMEWORKS = ("torch", "jax")


@cache
def load_suite(suite):
    """Its cases by name, each with its model and data sets in memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose as they compute their answers
        cases = load_model_tests(kind=suite)
    fill = {"node": with_arrays, "simple": from_folder, "real": from_light_model}[suite]
    if suite == "node" and not cases[0].model:  # an older onnx keeps them in files
        fill = from_folder
    return {case.name: fill(case) for case in sorted(cases, key=lambda case: case.name)}


def with_arrays(case):
    def convert(value):
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value if value is None or isinstance(value, dict) else np.asarray(value)

    return replace(case, data_sets=convert(case.data_sets))


def read_value(path, declared):
    if declared.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    if declared.type.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
    return to_array(onnx.load_tensor(path))


def to_array(tensor):
    """An older onnx has dtypes of its own for the types that numpy lacks."""
    if OLD_ONNX and tensor.data_type >= onnx.TensorProto.BFLOAT16:
        return read_tensor(tensor, Files(Source(None)))
    return numpy_helper.to_array(tensor)


def fed_inputs(model):
    stored = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in stored]


def from_folder(case):
    model = onnx.load(Path(case.model_dir, "model.onnx"))
    sides = {"input": fed_inputs(model), "output": model.graph.output}
    return replace(
        case,
        model=model,
        data_sets=[
            [
                [read_value(folder / f"{side}_{k}.pb", info) for k, info in enumerate(infos)]
                for side, infos in sides.items()
            ]
            for folder in sorted(Path(case.model_dir).glob("test_data_set_*"))
        ],
    )


def from_light_model(case):
    path = Path(onnx.__file__).parents[1] / case.url
    model = onnx.load(path)
    outputs = [
        read_value(path.with_name(f"{path.stem}_output_{k}.pb"), info) for k, info in enumerate(model.graph.output)
    ]
    return replace(case, model=model, data_sets=[([*map(Runner.generate_dummy_data, fed_inputs(model))], outputs)])


def known_failures():
    """(case, path) -> reason."""
    lines = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
    rows = [line.split(maxsplit=2) for line in lines if line.strip() and not line.startswith("#")]
    meant = {"all": [*PATHS, *FRAMEWORKS], "device": () if DEVICE in (None, "CPU") else PATHS}
    listed = [(name, word, reason) for name, paths, reason in rows for word in paths.split(",")]
    return {(name, path): reason for name, word, reason in listed for path in meant.get(word, [word])}


def compare(got, want, rtol, atol):
    """With ONNX's tolerances. Its own comparison is not used, as it overlooks a sequence's length and shapes."""
    if isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want), f"expected a sequence of {len(want)}"
        for pair in zip(got, want):
            compare(*pair, rtol, atol)
    else:
        coarse = isinstance(want, np.ndarray) and want.dtype.name == "bfloat16"
        assert_same(got, want, max(rtol, 2**-6) if coarse else rtol, atol)


def run_case(case, path):
    """What went wrong, or None; and where the nodes ran."""
    assert case.data_sets, f"{case.name} has no data to check"
    try:
        if path in FRAMEWORKS:
            run = frameworks.CONVERTERS[path](case.model)
            for inputs, outputs in case.data_sets:
                compare(run(inputs), outputs, case.rtol, case.atol)
            return None, {}
        prepared = backend.prepare(case.model, DEVICE or "CPU", jit=PATHS[path])
        for inputs, outputs in case.data_sets:
            compare(list(prepared.run(inputs)), outputs, case.rtol, case.atol)
        return None, dict(prepared.model.report().placement)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    parser.add_argument("--path", choices=[*PATHS, *FRAMEWORKS], action="append", help="default: all")
    parser.add_argument("--suite", choices=SUITES, action="append", help="default: all")
    parser.add_argument("--workers", type=int, default=limits.cpu_count())
    parser.add_argument("--verbose", action="store_true", help="print each case, and where its nodes ran")
    args = parser.parse_args()
    jobs = [
        (suite, case, path)
        for path in args.path or [*PATHS, *FRAMEWORKS]
        for suite in args.suite or (["node"] if path in FRAMEWORKS else SUITES)
        for name, case in load_suite(suite).items()
        if re.search(args.pattern, name)
    ]
    known, counts, nodes, mixes = known_failures(), defaultdict(Counter), Counter(), Counter()
    for (suite, case, path), result in zip(jobs, run_jobs(run_case, [job[1:] for job in jobs], args.workers, 600)):
        problem, placement = (str(result), {}) if isinstance(result, ChildProcessError) else result
        reason = known.get((case.name, path))
        verdict = "FAILED" if bool(problem) != bool(reason) else "known" if reason else "passed"
        counts[suite, path][verdict] += 1
        if problem or reason or args.verbose:
            detail = (
                (reason or problem) if problem else "it passes: take it off known_failures.txt" if reason else placement
            )
            print(f"{verdict} {case.name} ({path}): {detail}", flush=True)
        if path == "compiled" and not problem:
            nodes.update(placement)
            mixes[" and ".join(sorted(place for place, count in placement.items() if count)) or "none"] += 1
    for (suite, path), count in counts.items():
        print(
            f"{suite} suite, {path} path: {count['passed']} of {count.total()} passed, "
            f"{count['known']} known failures, {count['FAILED']} others"
        )
    if mixes:
        print(f"compiled path, nodes by place: {dict(nodes.most_common())}")
        print(f"compiled path, cases by the places of their nodes: {dict(mixes.most_common())}")
    return 1 if not jobs or any(count["FAILED"] for count in counts.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
