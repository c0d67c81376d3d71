"""Ops on strings, which are object arrays of `str`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import numpy as np

from ..parse.dtypes import FLOAT32, INT64, STRING
from ..parse.graph import Value
from ..primitives import objects
from ..primitives.builder import Builder
from ..registry import Attributes, Context, host_op, op
from ..system import limits
from ..system.records import record
from .lib import patterns
from .lib.common import check_choice, once
from .lib.elementwise import at_most, where
from .lib.keys import Keys, find
from .lib.primitives import beside, cast, dtype_of, filled, positions
from .ml.scores import as_rows

_FEW_SKIPS = 8  # up to here, the width of the input is not asked for, as that would tie a plan to it


def _strings(x: np.ndarray) -> list[str]:
    if not x.dtype.hasobject:
        raise TypeError("the input must hold strings")
    return x.ravel().tolist()


@host_op("EncodeStrings", domain="onnxops")
def encode_strings(*xs: np.ndarray, vocabulary: np.ndarray, ctx: Context) -> tuple[np.ndarray, ...]:
    return once(ctx.node, lambda: objects.encoder(vocabulary))(*xs)


@host_op("DecodeStrings", domain="onnxops")
def decode_strings(codes: np.ndarray, *, vocabulary: np.ndarray) -> np.ndarray:
    return vocabulary[codes, ...]


@host_op("StringConcat", since=20)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if not (x.dtype.hasobject and y.dtype.hasobject):
        raise TypeError("the input must hold strings")
    return np.asarray(x + y, STRING)


@host_op("RegexFullMatch", since=20)
def regex_full_match(x: np.ndarray, *, pattern: str = "", ctx: Context) -> np.ndarray:
    matches = once(ctx.node, lambda: patterns.full_matcher(pattern))
    return np.fromiter(map(bool, map(matches, _strings(x))), bool, x.size).reshape(x.shape)


@host_op("StringSplit", since=20)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    rows = [text.split(delimiter or None, maxsplit) for text in _strings(x)]
    return _padded(rows, x.shape, ""), np.fromiter(map(len, rows), INT64, x.size).reshape(x.shape)


def _padded(rows: list[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    width, flat = max(map(len, rows), default=0), []
    limits.check_allocation(len(rows) * width * 16)
    for row in rows:
        flat += row
        flat += [filler] * (width - len(row))
    return np.fromiter(flat, STRING, len(flat)).reshape(*shape, width)


@host_op("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: np.ndarray,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
    ctx: Context,
) -> np.ndarray:
    """What skl2onnx puts in front of TfIdfVectorizer."""
    rows = list(map(once(ctx.node, lambda: _cutter(separators, tokenexp, mincharnum)), _strings(x)))
    return _padded([["\x02", *row, "\x03"] for row in rows] if mark and any(rows) else rows, x.shape, pad_value)


def _cutter(separators: Sequence[str], tokenexp: str, shortest: int) -> patterns.Cutter:
    if not (separators or tokenexp) or shortest < 1:
        raise ValueError("it needs separators or tokenexp, and a mincharnum of 1 or more")
    if list(separators) == [""] or (not separators and tokenexp == "." and shortest == 1):
        return list  # every character, line breaks too
    return patterns.splitter(separators, shortest) if separators else patterns.finder(tokenexp, shortest)


class _Casing(Attributes):
    case_change_action: str = "NONE"
    is_case_sensitive: int = 0
    locale: str = ""
    stopwords: Sequence[str] = ()


@host_op("StringNormalizer", since=10)
def string_normalizer(x: np.ndarray, *, attrs: _Casing, ctx: Context) -> np.ndarray:
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must have the shape [C] or [1, C]")
    normalize = once(ctx.node, lambda: _normalizer(attrs))
    kept = list(normalize(_strings(x))) or [""]
    return np.fromiter(kept, STRING, len(kept)).reshape(*x.shape[:-1], -1)


def _normalizer(attrs: _Casing) -> Callable[[list[str]], Iterable[str]]:
    cases: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}
    if re.match(r"(tr|az)(\W|_|$)", attrs.locale):  # the languages whose letter i has other cases
        cases["LOWER"] = lambda text: _lower(text.replace("I", "ı"))
        cases["UPPER"] = lambda text: _upper(text.replace("i", "İ"))
    check_choice("case_change_action", attrs.case_change_action, cases)
    recase, fold = cases[attrs.case_change_action], cases["NONE" if attrs.is_case_sensitive else "LOWER"]
    if not (dropped := set(map(fold, attrs.stopwords))):
        return lambda texts: map(recase, texts)
    return lambda texts: map(recase, compress(texts, [text not in dropped for text in map(fold, texts)]))


def _lower(text: str) -> str:
    """Letter by letter, as the C library does: İ becomes a plain i, and a last Σ is like any other."""
    return text.lower() if text.isascii() else text.replace("İ", "i").replace("Σ", "σ").lower()


def _upper(text: str) -> str:
    """Letter by letter too, so ß stays ß."""
    if len(upper := text.upper()) == len(text):
        return upper
    return "".join(map(_capital, text))


def _capital(letter: str) -> str:
    """Where the full upper case is several letters, the title case may be one, as for Greek with an iota below."""
    return next(new for new in (letter.upper(), letter.title(), letter) if len(new) == 1)


@record()
class _Pool:
    """Grams as a trie. A gram's first n tokens are numbered by their place among `prefixes[n - 2]`, as the key
    (the number of the first n - 1) * (tokens.count + 1) + (the last token's number). So no key has a part of -1."""

    tokens: Keys
    prefixes: list[Keys]
    columns: list[np.ndarray]  # for each length and number: that gram's column, or -1, as for the number -1
    weights: np.ndarray  # of each column


def _pool(pool: Sequence[int | str], starts: list[int], indexes: list[int], weights: Sequence[float]) -> _Pool:
    numbers = {token: at for at, token in enumerate(dict.fromkeys(pool))}
    coded, grams = np.array([numbers[token] for token in pool], INT64), []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts {starts} do not fit a pool of {len(pool)}")
        grams.append(coded[start:end].reshape(-1, length))
    count = sum(map(len, grams))
    if len(indexes) != count or min(indexes, default=-1) < 0 or len(weights) not in (0, count):
        raise ValueError(f"ngram_indexes and weights do not fit {count} grams")
    limits.check_allocation(max(indexes) * 4)
    result = _Pool(Keys(list(numbers)), [], [], np.ones(max(indexes) + 1, FLOAT32))
    result.weights[indexes] = weights or 1

    reached, known, done = np.concatenate([part[:, 0] for part in grams]), len(numbers), 0
    for length, own in enumerate(grams, 1):  # `reached` has a number for each gram of this length or more
        if length > 1:
            last = np.concatenate([part[:, length - 1] for part in grams[length - 1 :]])
            keys, reached = np.unique(reached * (len(numbers) + 1) + last, return_inverse=True)
            result.prefixes.append(Keys(keys))
            known = len(keys)
        result.columns.append(np.full(known + 1, -1, INT64))
        result.columns[-1][reached[: len(own)]] = indexes[done : done + len(own)]
        reached, done = reached[len(own) :], done + len(own)
    return result


@op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    b: Builder,
    x: Value,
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
) -> Value:
    if mode not in ("TF", "IDF", "TFIDF") or not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError(
            f"cannot count grams of {min_gram_length} to {max_gram_length} with {max_skip_count} skips in mode '{mode}'"
        )
    if dtype_of(x).hasobject != bool(pool_strings):
        raise TypeError("the input and the pool differ in type")
    pool = once(ctx.node, lambda: _pool(pool_strings or pool_int64s, ngram_counts, ngram_indexes, weights))
    tokens, longest = find(b, as_rows(x), pool.tokens), min(max_gram_length, len(ngram_counts))
    (rows, width), size = tokens.shape, len(pool.weights)

    found = [b.Gather(pool.columns[0], tokens)] if min_gram_length == 1 else []
    strides = max_skip_count + 1 if max_skip_count < _FEW_SKIPS else int(min(max_skip_count + 1, width))
    padded = b.Concat(tokens, filled(tokens, (rows, (longest - 1) * strides), beside(tokens, -1, INT64)), axis=1)
    for stride in range(1, strides + 1):
        numbers = tokens
        for at in range(1, longest):
            last = b.Slice(padded, [at * stride], [at * stride + width], [1])
            numbers = find(b, numbers * (pool.tokens.count + 1) + last, pool.prefixes[at - 1])
            found += [b.Gather(pool.columns[at], numbers)] * (at + 1 >= min_gram_length)

    counts = filled(tokens, (rows * size, 1), beside(tokens, 0, FLOAT32))
    if found:  # a gram that the pool lacks adds 0 to the first column
        columns = b.Concat(*found, axis=1)
        places = where(columns < 0, 0, columns) + positions(columns, rows, 0, 2) * size
        places = places.reshape((rows * columns.shape[1],))
        ones = cast(columns >= 0, FLOAT32).reshape((*places.shape, 1))
        counts = b.PutRows(counts, places, ones, domain="onnxops", reduction="add")
    counts = counts.reshape((*x.shape[:-1], size))
    return counts if mode == "TF" else b.Mul(at_most(counts, 1) if mode == "IDF" else counts, pool.weights)
