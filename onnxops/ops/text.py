"""Ops on strings, which are object arrays of `str`."""
from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.registry import Context, host_op
from ..system import limits
from .lib.memo import once
from .lib.patterns import compile_re2
from .ml.scores import as_rows


def _strings(x: np.ndarray) -> list[str]:
    if not x.dtype.hasobject:
        raise TypeError("the input must hold strings")
    return x.ravel().tolist()


@host_op("StringConcat", since=20)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = np.broadcast_arrays(x, y)
    return np.array([a + b for a, b in zip(_strings(x), _strings(y))], object).reshape(x.shape)


@host_op("RegexFullMatch", since=20)
def regex_full_match(x: np.ndarray, *, pattern: str = "", ctx: Context) -> np.ndarray:
    longest = once(ctx.node, lambda: compile_re2(pattern))
    return np.array([longest(text, 0) == len(text) for text in _strings(x)], bool).reshape(x.shape)


@host_op("StringSplit", since=20)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    rows = [text.split(delimiter or None, maxsplit) for text in _strings(x)]
    return _padded(rows, x.shape, ""), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


def _padded(rows: list[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    limits.check_allocation(len(rows) * width * 8)
    return np.array([row + [filler] * (width - len(row)) for row in rows], object).reshape(*shape, width)


@host_op("Tokenizer", domain="com.microsoft")
def tokenizer(x: np.ndarray, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (),
              tokenexp: str = "", ctx: Context) -> np.ndarray:
    """What skl2onnx puts in front of TfIdfVectorizer."""
    if not (separators or tokenexp) or mincharnum < 1:
        raise ValueError("it needs separators or tokenexp, and a mincharnum of 1 or more")
    patterns = once(ctx.node, lambda: [compile_re2(pattern) for pattern in separators or [tokenexp]])

    def tokens(text: str) -> list[str]:
        if not separators:
            return [text[start:end] for start, end in _matches(patterns[0], text, mincharnum)]
        if list(separators) == [""]:
            return list(text)
        parts = [text]
        for pattern in patterns:
            parts = [piece for part in parts for piece in _between(pattern, part) if len(piece) >= mincharnum]
        return parts
    rows = [tokens(text) for text in _strings(x)]
    return _padded([["\x02", *row, "\x03"] for row in rows] if mark and any(rows) else rows, x.shape, pad_value)


def _matches(longest: Callable[[str, int], int], text: str, shortest: int = 1) -> Iterator[tuple[int, int]]:
    done = 0
    for start in range(len(text)):
        if start >= done and (end := longest(text, start)) >= start + shortest:
            yield start, (done := end)


def _between(longest: Callable[[str, int], int], text: str) -> list[str]:
    cuts = [0, *(cut for match in _matches(longest, text) for cut in match), len(text)]
    return [text[start:end] for start, end in zip(cuts[::2], cuts[1::2])]


@host_op("StringNormalizer", since=10)
def string_normalizer(x: np.ndarray, *, case_change_action: str = "NONE", is_case_sensitive: int = 0,
                      locale: str = "", stopwords: Sequence[str] = ()) -> np.ndarray:
    actions: dict[str, Any] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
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
def tf_idf_vectorizer(x: np.ndarray, *, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int,
                      ngram_counts: list[int], ngram_indexes: list[int], pool_int64s: Sequence[int] = (),
                      pool_strings: Sequence[str] = (), weights: Sequence[float] = (), ctx: Context) -> np.ndarray:
    if mode not in ("TF", "IDF", "TFIDF") or not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError(f"cannot count grams of {min_gram_length} to {max_gram_length} with {max_skip_count} skips "
                         f"in mode '{mode}'")
    if x.dtype.hasobject != bool(pool_strings):
        raise TypeError("the input and the pool differ in type")
    columns, scales = once(ctx.node, lambda: _pool(pool_strings or pool_int64s, ngram_counts, ngram_indexes, weights))
    rows = as_rows(x).tolist()
    limits.check_allocation(len(rows) * scales.nbytes)
    counts = np.zeros((len(rows), len(scales)), np.float32)
    for row, tokens in zip(counts, rows):
        for length in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for stride in range(1, min(max_skip_count + 1, len(tokens)) + 1) if length > 1 else [1]:
                grams = zip(*(tokens[at * stride:] for at in range(length)))
                np.add.at(row, [columns[gram] for gram in grams if gram in columns], np.float32(1))
    counts = counts if mode == "TF" else scales * (counts.clip(max=1) if mode == "IDF" else counts)
    return counts.reshape(*x.shape[:-1], len(scales))


def _pool(pool: Sequence[Any], starts: list[int], indexes: list[int],
          weights: Sequence[float]) -> tuple[dict[tuple[Any, ...], int], np.ndarray]:
    """Each gram's column, and each column's weight."""
    grams = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts {starts} do not fit a pool of {len(pool)}")
        grams += [tuple(pool[at:at + length]) for at in range(start, end, length)]
    if len(indexes) != len(grams) or min(indexes, default=-1) < 0 or len(weights) not in (0, len(grams)):
        raise ValueError(f"ngram_indexes and weights do not fit {len(grams)} grams")
    limits.check_allocation(max(indexes) * 4)
    scales = np.ones(max(indexes) + 1, np.float32)
    scales[indexes] = weights or 1
    return dict(zip(grams, indexes)), scales
