"""Ops on strings, which are object arrays of `str`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..core.registry import Context, host_op
from ..system import forking, limits
from .lib.memo import once
from .ml.scores import as_rows

if TYPE_CHECKING:
    from re2 import _Regexp as Pattern


def _strings(x: np.ndarray) -> list[str]:
    if not x.dtype.hasobject:
        raise TypeError("the input must hold strings")
    return x.ravel().tolist()


@host_op("StringConcat", since=20)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = np.broadcast_arrays(x, y)
    return np.array([a + b for a, b in zip(_strings(x), _strings(y))], object).reshape(x.shape)


def _compile(pattern: str) -> Pattern:
    """For UTF-8 bytes. RE2 is the syntax that ONNX names, and unlike Python's `re` it never takes exponential time."""
    with forking.postponed():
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


@host_op("RegexFullMatch", since=20)
def regex_full_match(x: np.ndarray, *, pattern: str = "") -> np.ndarray:
    compiled = _compile(pattern)
    return np.array([bool(compiled.fullmatch(_utf8(text))) for text in _strings(x)], bool).reshape(x.shape)


@host_op("StringSplit", since=20)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    rows = [text.split(delimiter or None, maxsplit) for text in _strings(x)]
    return _padded(rows, x.shape, ""), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


def _padded(rows: list[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    limits.check_allocation(len(rows) * width * 8)
    return np.array([row + [filler] * (width - len(row)) for row in rows], object).reshape(*shape, width)


@host_op("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: np.ndarray, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> np.ndarray:
    """What skl2onnx puts in front of TfIdfVectorizer."""
    if not (separators or tokenexp) or mincharnum < 1:
        raise ValueError("it needs separators or tokenexp, and a mincharnum of 1 or more")
    patterns = [_compile(pattern) for pattern in separators or [tokenexp]]

    def tokens(text: str) -> list[str]:
        if not separators:
            return _split(patterns[0], text, mincharnum)[1::2]
        if list(separators) == [""]:
            return list(text)
        parts = [text]
        for pattern in patterns:
            parts = [piece for part in parts for piece in _split(pattern, part)[::2] if len(piece) >= mincharnum]
        return parts

    rows = [tokens(text) for text in _strings(x)]
    return _padded([["\x02", *row, "\x03"] for row in rows] if mark and any(rows) else rows, x.shape, pad_value)


def _split(pattern: Pattern, text: str, shortest: int = 1) -> list[str]:
    """The text between the matches at even positions, and the matches at odd ones. Shorter matches are passed over."""
    utf8, pieces, done, position = _utf8(text), [], 0, 0
    while position < len(utf8) and (match := pattern.search(utf8, position)):
        if len(found := _text(match.group())) >= shortest:
            pieces += [_text(utf8[done : match.start()]), found]
            position = done = match.end()
        else:
            position = match.start() + 1
    return [*pieces, _text(utf8[done:])]


@host_op("StringNormalizer", since=10)
def string_normalizer(
    x: np.ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> np.ndarray:
    actions: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    if case_change_action not in actions:
        raise ValueError(f"case_change_action '{case_change_action}' is unknown")
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must have the shape [C] or [1, C]")
    dotless = re.match(r"(tr|az)(\W|_|$)", locale)  # the languages whose letter i has other cases

    def recase(text: str, action: str) -> str:
        if dotless and action != "NONE":
            text = text.replace("i", "İ") if action == "UPPER" else text.replace("I", "ı")
        if text.isascii() or action == "NONE":
            return actions[action](text)
        # Letter by letter, as the C library does: ß stays ß, and İ becomes a plain i.
        changed = [(letter, actions[action](letter)) for letter in text]
        return "".join(new[0] if len(new) == 1 or action == "LOWER" else old for old, new in changed)

    folding = "NONE" if is_case_sensitive else "LOWER"
    dropped = {recase(word, folding) for word in stopwords}
    kept = [recase(text, case_change_action) for text in _strings(x) if recase(text, folding) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@host_op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: np.ndarray,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
    ctx: Context,
) -> np.ndarray:
    if mode not in ("TF", "IDF", "TFIDF") or not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError(
            f"cannot count grams of {min_gram_length} to {max_gram_length} with {max_skip_count} skips in mode '{mode}'"
        )
    if x.dtype.hasobject != bool(pool_strings):
        raise TypeError("the input and the pool differ in type")
    columns, scales = once(ctx.node, lambda: _pool(pool_strings or pool_int64s, ngram_counts, ngram_indexes, weights))
    rows = as_rows(x).tolist()
    limits.check_allocation(len(rows) * scales.nbytes)
    counts = np.zeros((len(rows), len(scales)), np.float32)
    for row, tokens in zip(counts, rows):
        for length in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for stride in range(1, min(max_skip_count + 1, len(tokens)) + 1) if length > 1 else [1]:
                grams = zip(*(tokens[at * stride :] for at in range(length)))
                np.add.at(row, [columns[gram] for gram in grams if gram in columns], np.float32(1))
    counts = counts if mode == "TF" else scales * (counts.clip(max=1) if mode == "IDF" else counts)
    return counts.reshape(*x.shape[:-1], len(scales))


def _pool(
    pool: Sequence[int | str], starts: list[int], indexes: list[int], weights: Sequence[float]
) -> tuple[dict[tuple[int | str, ...], int], np.ndarray]:
    """Each gram's column, and each column's weight."""
    grams = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts {starts} do not fit a pool of {len(pool)}")
        grams += [tuple(pool[at : at + length]) for at in range(start, end, length)]
    if len(indexes) != len(grams) or min(indexes, default=-1) < 0 or len(weights) not in (0, len(grams)):
        raise ValueError(f"ngram_indexes and weights do not fit {len(grams)} grams")
    limits.check_allocation(max(indexes) * 4)
    scales = np.ones(max(indexes) + 1, np.float32)
    scales[indexes] = weights or 1
    return dict(zip(grams, indexes)), scales
