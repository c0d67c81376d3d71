"""Tables and JSON. All text passes through `printable`, as names come from the model."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...errors import printable, without_secrets

if TYPE_CHECKING:
    from rich.text import Text


@dataclass(frozen=True)
class Styled:
    """Text with one of rich's styles, which shows only on a terminal."""

    text: object
    style: str

    def __str__(self) -> str:
        return str(self.text)


STATUSES = {
    "ok": Styled("ok", "green"),
    "wrong": Styled("WRONG", "bold red"),
    "failed": Styled("FAILED", "bold red"),
    "unchecked": Styled("unchecked", "yellow"),
}


def say(*parts: object) -> None:
    """Prints one line."""
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(*map(_rich_text, parts), soft_wrap=True)
    else:
        print(*map(printable, parts))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table, then an empty line. A column whose title starts with ">" is aligned right; None is an empty cell."""
    titles = [title.removeprefix(">") for title in columns]
    right = [title.startswith(">") for title in columns]
    if cells := [["" if cell is None else cell for cell in row] for row in rows]:
        (_draw if sys.stdout.isatty() else _align)(titles, right, cells)
        print()


def _draw(titles: list[str], right: list[bool], rows: list[list[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    drawn = Table(box=None, pad_edge=False, header_style="bold cyan", show_header=any(titles))
    for title, to_right in zip(titles, right):
        drawn.add_column(_rich_text(title), justify="right" if to_right else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*map(_rich_text, row))
    Console().print(drawn)


def _align(titles: list[str], right: list[bool], rows: list[list[object]]) -> None:
    """For a pipe or a file: one line a row, however long."""
    lines = [[*map(printable, titles)]] * any(titles) + [[*map(printable, row)] for row in rows]
    widths = [max(len(line[column]) for line in lines if column < len(line)) for column in range(len(titles))]
    for line in lines:
        cells = (
            text.rjust(width) if to_right else text.ljust(width) for text, width, to_right in zip(line, widths, right)
        )
        print("  ".join(cells).rstrip())


def _rich_text(cell: object) -> Text:
    from rich.text import Text  # a plain string would be read as markup

    return Text(printable(cell), cell.style if isinstance(cell, Styled) else "")


def to_json(data: object, indent: int | None = None) -> str:
    """Strict JSON, in ASCII. It has no NaN or infinity, so those become the strings "nan", "inf" and "-inf"."""
    return json.dumps(_plain(data), indent=indent, allow_nan=False)


def print_json(data: object) -> None:
    print(to_json(data, indent=2))


def write_page(path: str, name: str, facts: object) -> None:
    """A self-contained page: page.html around the command's own part, which draws `facts`."""
    shell, body = (Path(__file__).with_name(f"{part}.html").read_text(encoding="utf-8") for part in ("page", name))
    data = to_json(facts).replace("<", "\\u003c")  # no name can end the script
    Path(path).write_text(shell.replace("@NAME@", name).replace("@BODY@", body).replace("@FACTS@", data), "utf-8")


def short_name(source: str) -> str:
    return "/".join(Path(without_secrets(source)).parts[-2:])


def _plain(data: object) -> object:
    if isinstance(data, np.ndarray | np.generic):
        data = data.tolist()
    if is_dataclass(data) and not isinstance(data, type):
        data = asdict(data)
    if isinstance(data, Mapping):
        return {str(key): _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_plain(item) for item in data]
    if isinstance(data, complex | os.PathLike) or isinstance(data, float) and not math.isfinite(data):
        return str(data)
    return data


def size(nbytes: float) -> str:
    power = sum(nbytes >= 1000**step for step in (1, 2, 3))
    return f"{nbytes / 1000**power:.1f} {'kMG'[power - 1]}B" if power else f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
