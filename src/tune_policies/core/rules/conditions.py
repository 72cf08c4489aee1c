"""The conditions of `where`, such as "latency <= 25". They are parsed, and never run as code."""

import math
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from tune_policies.core.rules import arguments

_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FORM = re.compile(r"([^<>=!]+)(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
# This finds arithmetic or logic to the left of the operator, which is refused. A key may still
# contain a slash, a hyphen or a space.
_EXPRESSION = re.compile(r"[*&|%^]|\s[-+/]\s|\w\+\w|^(abs|min|max|len)\(|^not\s|^[\d.]+$")
_TYPOGRAPHY = str.maketrans({"\u2264": "<=", "\u2265": ">=", "\u2212": "-"})
_MOST_CHARACTERS = 1000


class Condition(NamedTuple):
    key: str
    operator: str
    limit: float

    def __str__(self) -> str:
        return f"{self.key} {self.operator} {self.limit!r}".removesuffix(".0")

    def holds(self, value: float | None) -> bool:
        return value is not None and bool(_OPERATORS[self.operator](value, self.limit))


def parse(owner: str, where: object) -> tuple[Condition, ...]:
    given = where if isinstance(where, Sequence) and not isinstance(where, str) else [where]
    return () if where is None else tuple(_parse_one(owner, one) for one in given)


def _parse_one(owner: str, text: object) -> Condition:
    is_text = isinstance(text, str) and len(text) <= _MOST_CHARACTERS
    found = _FORM.fullmatch(str(text).translate(_TYPOGRAPHY).strip()) if is_text else None
    key = found[1].strip() if found else ""
    if not found or not key or _EXPRESSION.search(key) or not math.isfinite(float(found[3])):
        expected = (
            "a key, one of < <= > >=, and a number, as in 'latency <= 25', or a list of those"
        )
        arguments.refuse(owner, "where", expected, text)
    is_quoted = len(key) > 2 and key[0] == key[-1] and key[0] in "'\"`"
    return Condition(key[1:-1] if is_quoted else key, found[2], float(found[3]))
