"""Regular expressions. RE2 is the syntax that ONNX names, and unlike Python's `re` it never takes exponential time.

But each of its matches costs microseconds of Python, so `re` takes the patterns that only repeat one set of characters.
On those it is linear too, and its first match is RE2's longest.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...system.imports import importing

if TYPE_CHECKING:
    from re2 import _Regexp as Pattern

Cutter = Callable[[str], list[str]]
_MARK = r"""\\[-!"#$%&'()*+,./:;<=>?@^_`{|}~\[\]]"""
_IN_SET = r"[^-\\\[\]^&~|]"
_SET = rf"[^\\+*?()|\[\]{{}}^$]|{_MARK}|\\[wWdDsS]|\[\^?(?:{_IN_SET}(?:-{_IN_SET})?|{_MARK}|\\[wds])+-?\]"
_RUN = rf"(?P<start>\\b)?(?P<set>{_SET})(?P<more>(?P=set)*)(?P<count>\+|\{{[1-9]\d?(?:,[1-9]?\d?)?\}})?(?P<end>\\b)?"
_SPACES = r"\t\n\f\r\x20"  # RE2's \s, which lacks \v


def _compile(pattern: str) -> Pattern:
    """For UTF-8 bytes."""
    with importing():
        import re2
    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        raise ValueError(f"the pattern is not valid for RE2: {error.args[0].decode(errors='replace')}") from None


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(utf8: bytes) -> str:
    return utf8.decode(errors="surrogatepass")


def _as_run(pattern: str) -> re.Match[str] | None:
    """Its parts, if it repeats one set. Only a word is sure to end at a \\b, with no going back."""
    run = re.fullmatch(_RUN, pattern, re.ASCII)
    fits = run and (not run["end"] or run["set"] == r"\w") and ",0" not in (run["count"] or "")
    return run if fits else None


def _for_python(run: re.Match[str]) -> str:
    one = {r"\s": f"[{_SPACES}]", r"\S": f"[^{_SPACES}]"}.get(run["set"], run["set"].replace(r"\s", _SPACES))
    repeats = 1 + len(run["more"]) // len(run["set"])
    return run.expand(r"\g<start>") + one * repeats + run.expand(r"\g<count>\g<end>")


def full_matcher(pattern: str) -> Callable[[str], object]:
    compiled = _compile(pattern)
    if run := _as_run(pattern):
        return re.compile(_for_python(run), re.ASCII).fullmatch
    return lambda text: compiled.fullmatch(_utf8(text))


def finder(pattern: str, shortest: int) -> Cutter:
    """Lists a text's matches, and passes over those that are too short."""
    compiled = _compile(pattern)
    if not (run := _as_run(pattern)):
        return lambda text: _split(compiled, text, shortest)[1::2]
    find_all = re.compile(_for_python(run), re.ASCII).findall
    return find_all if shortest == 1 else lambda text: [found for found in find_all(text) if len(found) >= shortest]


def splitter(separators: Sequence[str], shortest: int) -> Cutter:
    """Cuts a text at each of the patterns in turn, and drops the pieces that are too short."""
    cutters = list(map(_cutter, separators))
    runs = [run for run in map(_as_run, separators) if run and run[0] in (run["set"], run["set"] + "+")]
    if len(runs) == len(separators):  # single characters cut the same in any order
        cutters = [re.compile("|".join(map(_for_python, runs)), re.ASCII).split]

    def split(text: str) -> list[str]:
        parts = [text]
        for cut in cutters:
            parts = [piece for part in parts for piece in cut(part) if len(piece) >= shortest]
        return parts

    return split


def _cutter(pattern: str) -> Cutter:
    compiled = _compile(pattern)
    if run := _as_run(pattern):
        return re.compile(_for_python(run), re.ASCII).split
    return lambda text: _split(compiled, text)[::2]


def _split(pattern: Pattern, text: str, shortest: int = 1) -> list[str]:
    """The text between the matches at even positions, and the matches at odd ones. Shorter matches are passed over."""
    utf8, pieces, done, position = _utf8(text), [], 0, 0
    while position < len(utf8) and (match := pattern.search(utf8, position)):
        start, end = match.span()
        if len(found := _text(utf8[start:end])) >= shortest:
            pieces += [_text(utf8[done:start]), found]
            position = done = end
        else:
            position = start + 1
    return [*pieces, _text(utf8[done:])]
