"""String ops and ImageDecoder."""

import io
import sys

import numpy as np
import pytest
from PIL import Image
from support import check_op

import onnxops


def strings(*values):
    return np.array(values, object)


TEXTS = strings(
    "", "a", "A", "ab", "aab", "abab", "a\n", "a\nb", "12", "٣", "é", "É", "a b", "a.b", "]", "-", "α", "a{,2}"
)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(a|b)*",
        r"a{2}b|(ab){1,2}?",
        r"a{1,}b?",
        r"\d+",
        r"\w",
        r"\pL+",
        r"\p{Greek}",
        r"\P{Ll}",
        r"[[:alpha:]\d]+",
        r"[^a-c]",
        r"[]-]",
        r"(?i)a|é",
        r"(?i:a)b",
        r"a.b",
        r"(?s)a.b",
        r"a$\n?",
        r"(?m)a$\n^b",
        r"\Qa.b\E",
        r"a\b.\bb\z",
        r"a\Bb",
        r"(?P<n>a*)*\x62",
        r"a{,2}",
        r"\S\s\S",
        r"\141|",
    ],
)
def test_regex_follows_re2(pattern):
    check_op("RegexFullMatch", TEXTS, pattern=pattern)


def test_regex_does_not_backtrack():
    check_op("RegexFullMatch", strings("a" * 10_000), pattern="(a+)+b")


@pytest.mark.parametrize(
    "pattern", ["(a", "a)", "*a", "[a", r"(a)\1", "(?=a)", "a{3,2}", "[z-a]", "((a{999}){999}){999}"]
)
def test_a_bad_pattern_is_an_error(pattern):
    with pytest.raises(onnxops.NodeError, match="the pattern is"):
        check_op("RegexFullMatch", TEXTS, pattern=pattern, oracle=[])


def test_string_concat_broadcasts():
    check_op("StringConcat", TEXTS[:, None], strings("x", "ü"))


@pytest.mark.parametrize("attrs", [{}, {"delimiter": "b"}, {"delimiter": "a", "maxsplit": 1}])
def test_string_split(attrs):
    check_op("StringSplit", strings(["a  b c", " a"], ["abba", "b"]), outputs=2, **attrs)


@pytest.mark.parametrize(
    "mark, attrs",
    [
        (0, {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2}),
        (1, {"tokenexp": "a|ab|.", "mincharnum": 1}),
        (0, {"tokenexp": r"\b\w\w+\b", "mincharnum": 1}),
        (1, {"separators": [" +", r"\."], "mincharnum": 2}),
        (0, {"tokenexp": "ab|bc a|dé|é.f", "mincharnum": 3}),
        (0, {"separators": [""], "mincharnum": 1}),
    ],
)
def test_tokenizer(mark, attrs):
    x = strings("abc a  dé.fg,h", "", " ab")
    check_op("Tokenizer", x, domain="com.microsoft", mark=mark, pad_value="#", **attrs)


@pytest.mark.parametrize("one", [r"\w", r"\W", r"\s", r"\S", r"\d", ".", "é", r"\.", "[a-c_]", r"[^\sa]", r"[\w-]"])
def test_patterns_that_repeat_one_set(one):
    """Python's `re` takes these, and must agree with RE2."""
    rng = np.random.default_rng(0)
    x = strings(*("".join(rng.choice(list("aab_1٣é. \t\v\n-"), length)) for length in list(range(12)) * 4))
    for pattern in [one, one + "+", one * 2 + "+", one + "{2}", one + "{2,3}", rf"\b{one}+", rf"\b{one}{one}+\b"]:
        check_op("RegexFullMatch", x, pattern=pattern, paths=["walk"])
        for attrs in [{"tokenexp": pattern}, {"separators": [pattern, "b"]}]:
            for shortest in [1] if pattern == "." else [1, 2]:  # onnxruntime refuses that pair
                attrs |= {"mark": 0, "pad_value": "#", "mincharnum": shortest}
                check_op("Tokenizer", x, domain="com.microsoft", paths=["walk"], **attrs)


@pytest.mark.parametrize(
    "attrs, want",
    [
        ({"stopwords": ["THE"], "case_change_action": "UPPER"}, ["STRAßE", "Í"]),
        ({"stopwords": ["the"], "is_case_sensitive": 1, "case_change_action": "LOWER"}, ["the", "straße", "í"]),
        ({"stopwords": ["the", "straße", "Í"]}, [""]),
    ],
)
def test_string_normalizer(attrs, want):
    check_op("StringNormalizer", strings(["The", "Straße", "í"]), oracle=[strings(want)], **attrs)


def test_upper_case_of_greek_with_an_iota_subscript():
    """The full upper case of U+1FB3 is two letters. As in onnxruntime, it takes its one-letter upper case."""
    x, want = strings(["\u1fb3\u03b4\u03c9", "\u1ff3"]), strings(["\u1fbc\u0394\u03a9", "\u1ffc"])
    check_op("StringNormalizer", x, oracle=[want], case_change_action="UPPER")


@pytest.mark.parametrize("seed, mode", list(enumerate(["TF", "IDF", "TFIDF"] * 2)))
def test_tf_idf(seed, mode):
    rng = np.random.default_rng(seed)
    x, pool = rng.integers(0, 3, (2, 30)[seed % 2 :]), [0, 1, 0, 1, 2, 2, 0, 1, 2]
    x = x if seed < 3 else x.astype(str).astype(object)
    pool = {"pool_int64s": pool} if seed < 3 else {"pool_strings": [*map(str, pool)]}
    check_op(
        "TfIdfVectorizer",
        x,
        mode=mode,
        min_gram_length=1 + seed % 2,
        max_gram_length=3,
        max_skip_count=seed,
        ngram_counts=[0, 2, 6],
        ngram_indexes=rng.permutation(5).tolist(),
        weights=rng.random(5).tolist(),
        **pool,
    )


PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


@pytest.mark.parametrize(
    "pixels, order, want",
    [
        (PIXELS, "RGB", PIXELS),
        (PIXELS, "BGR", PIXELS[..., ::-1]),
        (PIXELS[..., 0], "RGB", PIXELS[..., [0, 0, 0]]),
        (PIXELS[..., 0].astype(np.uint16) * 257, "Grayscale", PIXELS[..., :1]),
    ],
)
def test_image_decoder(pixels, order, want):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    check_op("ImageDecoder", np.frombuffer(file.getvalue(), np.uint8), pixel_format=order, oracle=[want], place="host")


def test_a_broken_image_is_empty():
    check_op("ImageDecoder", PIXELS.ravel(), oracle=[np.empty((0, 0, 3), np.uint8)], place="host")


def test_image_decoder_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnxops.UnsupportedError, match="Pillow"):
        check_op("ImageDecoder", PIXELS.ravel(), oracle=[])
