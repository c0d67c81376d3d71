"""Puts the tables together: in the report that a run prints, and between the markers of the README and the docs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import chart
import tables
from catalog import LLAMA
from sections import SECTIONS
from tables import paragraphs, table
from targets import Results, verdicts

MARKED = re.compile(r"<!-- bench: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
PAGES, CHART = ["README.md", "docs/performance.md"], "docs/figures.svg"


class Block(NamedTuple):
    title: str
    make: Callable[[Results], str]
    sections: list[str]


BLOCKS = {
    block.make.__name__: block
    for block in [
        Block("The headline figures", tables.headline, ["steady", "warm", "cold"]),
        Block("A token", tables.token, ["chat"]),
        Block("One call", tables.steady, ["steady"]),
        Block("One call of a small model", tables.small, ["small"]),
        Block("One call of a less usual architecture", tables.tail, ["tail"]),
        Block("Loops whose sizes depend on data", tables.growing, ["growing"]),
        Block("A Loop that appends", tables.loop, ["loop"]),
        Block("A conversation with `chat_int4`", tables.chat, ["chat"]),
        Block("A step of `smollm2` for several sequences", tables.batch, ["batch"]),
        Block("Beam search through an encoder-decoder", tables.searches, ["beams"]),
        Block("Changing lengths", tables.lengths, ["sentences", "decode"]),
        Block("Padded batches through `minilm`", tables.padded, ["padding"]),
        Block("A new process to its first result, with empty caches", tables.cold, ["cold"]),
        Block("From the import to the first result, with empty caches", tables.tail_cold, ["tail_cold"]),
        Block("A new process to its first result, with a warm cache", tables.warm, ["warm"]),
        Block("Peak memory", tables.memory, ["warm"]),
        Block("Large graphs and large weights", tables.large, ["scale"]),
        Block("Inside tinygrad and torch", tables.embedded, ["frozen", "torch"]),
        Block("Gradients in torch", tables.in_torch, ["training", "saliency"]),
        Block("A training step in tinygrad", tables.tinygrad_step, ["tinygrad_step"]),
        Block("The debugger", tables.debug, ["debug"]),
        Block("A comparison of two models", tables.validate, ["validate"]),
        Block("Threads", tables.threads, ["threads"]),
        Block("Tensors in place of arrays", tables.tensors, ["tensors"]),
        Block("New weights", tables.update, ["update"]),
        Block("`precision=`", tables.precision, ["precision"]),
        Block('`precision="int8"`', tables.eight_bits, ["int8"]),
        Block("On the device, beside tinygrad's own runner", tables.device, ["device", "recordings"]),
        Block("Share of the hardware's limit", tables.limits, ["limits"]),
        Block("Beside the baseline", tables.baseline, []),
    ]
}


def report(results: Results) -> str:
    words = {True: "yes", False: "**no**", None: "unknown"}
    judged = ([row.what, row.target, row.onnxops, words[row.met]] for row in verdicts(results))
    wrong = ([*place, row["problem"][:200]] for *place, row in problems(results))
    parts = {
        "Targets": paragraphs(
            "A bare number is a ratio to onnxruntime in the same run, unless the row names another; "
            "below 1 is faster or smaller. Means are geometric.",
            table(["what", "target", "onnxops", "met"], judged),
        ),
        **{block.title: block.make(results) for block in BLOCKS.values()},
        "Problems": table(["section", "case", "engine", "problem"], wrong),
    }
    titled = (f"### {title}\n\n{text}" for title, text in parts.items() if text)
    return paragraphs(f"{_machine(results)} {_versions(results)}", *titled) + "\n"


def problems(results: Results) -> Iterator[tuple[str, str, str, Results]]:
    for section in SECTIONS:
        for case, rows in results.get(section, {}).items():
            yield from ((section, case, label, row) for label, row in rows.items() if row.get("problem"))


def write(checkout: Path, results: Results) -> list[str]:
    """Rewrites the pages and draws the chart. Returns the names of the tables that were left as they were."""
    marked = []
    for path in (checkout / page for page in PAGES):
        page = path.read_text(encoding="utf-8")
        marked += MARKED.findall(page)
        path.write_text(MARKED.sub(lambda match: _rewritten(match, results), page), encoding="utf-8")
    if _fresh("headline", results):
        drawn = chart.draw(tables.headline_ratios(results), _machine(results).replace("`", ""))
        (checkout / CHART).write_text(drawn, encoding="utf-8")
    return [name for name in marked if not _fresh(name, results)]


def _rewritten(match: re.Match[str], results: Results) -> str:
    text = _fresh(match[1], results)
    return f"<!-- bench: {match[1]} -->\n{text}\n<!-- end -->" if text else match[0]


def _fresh(name: str, results: Results) -> str:
    """A table and its machine; or nothing, unless all its rows were measured on the kind of device that it is about."""
    on_cpu = results["about"]["device"] == "CPU"
    if name == "versions":
        return _versions(results) if on_cpu else ""
    for one in BLOCKS[name].sections:
        if SECTIONS[one].off_cpu == on_cpu or not results.get(one, {}).keys() >= set(SECTIONS[one].cases):
            return ""
    text = BLOCKS[name].make(results)
    return text and paragraphs(text, f"*{_machine(results)}*")


def _machine(results: Results) -> str:
    about = results["about"]
    engine = f"`{about['kernels']}` kernels" if about["device"] == "CPU" else f"onnxops on the device {about['device']}"
    return f"{results.get('cpu_name', about['cpu'])}, {engine}, {about['threads']} threads."


def _versions(results: Results) -> str:
    names = tables.NAMES | {"llama-cpp-python": f"{LLAMA} from llama-cpp-python"}
    versions = (f"{names.get(name, name)} {version}" for name, version in results["about"]["versions"].items())
    return f"The versions are {', '.join(versions)}."
