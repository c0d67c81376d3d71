"""Matches RE2 patterns in time linear in the text, as RE2 does. Python's `re` can take exponential time.

`re` only decides whether one character fits one atom. The pattern's structure becomes an automaton here.
"""
from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

Test = Callable[[str], Any]
Tree = tuple[Any, ...]  # ("char", test), ("at", name), ("all", *trees), ("any", *trees), ("many", tree, least, most)
_MAX_STATES, _MAX_REPEAT = 100_000, 1000
_NAMED = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "ascii": r"\x00-\x7f", "blank": r"\t ", "cntrl": r"\x00-\x1f\x7f",
          "digit": "0-9", "graph": "!-~", "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`{-~", "upper": "A-Z",
          "space": r"\t-\r ", "word": "0-9A-Za-z_", "xdigit": "0-9A-Fa-f", "d": "0-9", "s": r"\t\n\f\r ",
          "w": "0-9A-Za-z_"}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v"))
_CATEGORIES = "Any|C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[c-fios]?|S[ckmo]?|Z[lps]?"
# Python has no table of scripts, so a character's is taken from the start of its Unicode name.
_SCRIPTS = {"Han": "CJK", **{name: name.upper() for name in (
    "Arabic Armenian Bengali Cyrillic Devanagari Georgian Greek Hangul Hebrew Hiragana Katakana Latin Tamil Thai"
).split()}}


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0
        self.flags: set[str] = set()

    def eat(self, regex: str) -> re.Match[str] | None:
        if found := re.compile(regex, re.DOTALL).match(self.pattern, self.at):
            self.at = found.end()
        return found

    def error(self) -> ValueError:
        return ValueError(f"the pattern is not valid RE2 syntax, or is not supported, near position {self.at}")

    def alternatives(self) -> Tree:
        branches: list[list[Tree]] = [[]]
        while self.at < len(self.pattern) and self.pattern[self.at] != ")":
            if self.eat(r"\|"):
                branches.append([])
            elif found := self.eat(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self.flags = (self.flags | set(found[1])) - set(found[2] or "")
            elif found := self.eat(r"\\Q(.*?)(?:\\E|\Z)"):
                branches[-1] += [("char", self.matcher(re.escape(char))) for char in found[1]]
            elif found := self.eat(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??"):
                least = int(found[2] or found[1] == "+")
                most = 1 if found[1] == "?" else int(found[4]) if found[4] else None if found[1] or found[3] else least
                sensible = least <= (least if most is None else most) <= _MAX_REPEAT
                if not branches[-1] or not sensible or self.eat("[*+]"):
                    raise self.error()
                branches[-1][-1] = "many", branches[-1][-1], least, most
            else:
                branches[-1].append(self.atom())
        return "any", *(("all", *branch) for branch in branches)

    def atom(self) -> Tree:
        if found := self.eat(r"\((?:\?P?<\w+>|\?([imsU]*)(?:-([imsU]+))?:|(?!\?))"):
            outer, self.flags = self.flags, (self.flags | set(found[1] or "")) - set(found[2] or "")
            tree, self.flags = self.alternatives(), outer
            if not self.eat(r"\)"):
                raise self.error()
            return tree
        if found := self.eat(r"\\([AzbB])|([$^])"):
            return "at", found[1] or (found[2] if "m" in self.flags else "A" if found[2] == "^" else "z")
        if self.eat(r"\."):
            return "char", self.matcher("(?s:.)" if "s" in self.flags else ".")
        if found := self.eat(r"\[(\^?)"):
            tests = [self.member()]
            while not self.eat(r"\]"):
                tests.append(self.member())
            return "char", lambda char: any(test(char) for test in tests) != bool(found[1])
        if self.eat(r"\("):
            raise self.error()
        return "char", self.named_class() or self.matcher(re.escape(self.character()))

    def member(self) -> Test:
        """One item between brackets."""
        if found := self.eat(r"\[:(\^?)([a-z]{2,}):\]"):
            if found[2] not in _NAMED:
                raise self.error()
            return self.matcher(f"[{found[1]}{_NAMED[found[2]]}]")
        if test := self.named_class():
            return test
        first = self.character()
        last = self.character() if self.eat(r"-(?!\])") else first
        if last < first:
            raise self.error()
        return self.matcher(f"[{re.escape(first)}-{re.escape(last)}]")

    def named_class(self) -> Test | None:
        if found := self.eat(r"\\([dswDSW])"):
            return self.matcher(f"[{'^' * found[1].isupper()}{_NAMED[found[1].lower()]}]")
        if not (found := self.eat(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        name, wanted, fold = found[3] or found[4], (found[1] == "p") != bool(found[2]), "i" in self.flags
        if name not in _SCRIPTS and not re.fullmatch(_CATEGORIES, name):
            raise self.error()

        def belongs(char: str) -> bool:
            if name in _SCRIPTS:
                return unicodedata.name(char, "").startswith(_SCRIPTS[name] + " ")
            return name == "Any" or unicodedata.category(char).startswith(name)
        return lambda char: (belongs(char) or fold and belongs(char.swapcase()[0])) == wanted

    def character(self) -> str:
        if found := self.eat(r"\\x(?:\{([0-9A-Fa-f]{1,6})\}|([0-9A-Fa-f]{2}))|\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(found[3], 8) if found[3] else int(found[1] or found[2], 16))
        if found := self.eat(r"\\([afnrtv]|[^0-9A-Za-z])|([^\\])"):
            return found[2] or _CONTROLS.get(found[1], found[1])
        raise self.error()

    def matcher(self, regex: str) -> Test:
        return re.compile(regex, re.IGNORECASE if "i" in self.flags else 0).match


def _build(tree: Tree, then: int, states: list[Tree]) -> int:
    """Adds the states that match `tree` and go on to `then`, and returns the first."""
    def add(*state: Any) -> int:
        if len(states) > _MAX_STATES:
            raise ValueError("the pattern is too large")
        states.append(state)
        return len(states) - 1

    kind, *parts = tree
    if kind == "any":
        return add("fork", *(_build(part, then, states) for part in parts))
    if kind == "all":
        return functools.reduce(lambda after, part: _build(part, after, states), reversed(parts), then)
    if kind != "many":
        return add(kind, parts[0], then)
    part, least, most = parts
    start = then
    if most is None:
        start = add()
        states[start] = "fork", _build(part, start, states), then
    for _ in range((most or least) - least):
        start = add("fork", _build(part, start, states), then)
    return _build(("all", *[part] * least), start, states)


def _kind(char: str) -> str:
    """All that an assertion needs to know of a character."""
    return char if char in "\n" else "w" if char.isascii() and (char.isalnum() or char == "_") else " "


def compile_re2(pattern: str) -> Callable[[str, int], int]:
    """A function of a text and a start, that says where the longest match from there ends; -1 if there is none."""
    parser = _Parser(pattern)
    states: list[Tree] = [("end",)]
    first = _build(parser.alternatives(), 0, states)
    if parser.at < len(pattern):
        raise parser.error()

    @functools.lru_cache(maxsize=4096)
    def advance(active: frozenset[int], before: str, char: str) -> tuple[bool, frozenset[int]]:
        """Whether a match ends between a character of the kind `before` and `char`, and the states after `char`."""
        boundary = (before == "w") != (_kind(char) == "w")
        holds = {"A": not before, "z": not char, "^": before in "\n", "$": char in "\n", "b": boundary,
                 "B": not boundary}
        seen, pending, reached = set(), list(active), set()
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                kind, *rest = states[at]
                pending += rest if kind == "fork" else rest[1:] if kind == "at" and holds[rest[0]] else []
                if kind == "char" and char and rest[0](char):
                    reached.add(rest[1])
        return 0 in seen, frozenset(reached)

    def longest(text: str, start: int) -> int:
        active, before, end = frozenset([first]), _kind(text[start - 1] if start else ""), -1
        for at in range(start, len(text) + 1):
            matched, active = advance(active, before, char := text[at:at + 1])
            before, end = _kind(char), at if matched else end
            if not active:
                break
        return end
    return longest
