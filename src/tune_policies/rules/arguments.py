"""Checks of the plain values that users pass."""

import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Literal, NoReturn

Mode = Literal["max", "min"]
Scope = Literal["trial", "experiment"]


def refuse(owner: str, name: str, expected: str, value: object) -> NoReturn:
    raise ValueError(f"{owner}: {name} must be {expected}, got {value!r}.")


def whole(owner: str, name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        refuse(owner, name, f"a whole number, {minimum} or more", value)
    return int(value)


def number(owner: str, name: str, value: object, minimum: float | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        refuse(owner, name, "a finite number", value)
    if minimum is not None and float(value) < minimum:
        refuse(owner, name, f"{minimum:g} or more", value)
    return float(value)


def delta(owner: str, value: object) -> float | str:
    """A gain: a number, or a share of the score to beat, such as "1%"."""
    if not isinstance(value, str):
        return number(owner, "min_delta", value, 0)
    if (found := re.fullmatch(r"\s*(\d{1,9}\.?\d*|\.\d+)\s*%\s*", value)) is None:
        refuse(owner, "min_delta", "a number, or a percentage such as '1%'", value)
    return f"{float(found[1]):f}".rstrip("0").rstrip(".") + "%" if float(found[1]) else 0.0


def metric(owner: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        refuse(owner, "metric", "the name of a reported value, such as 'accuracy'", value)
    return value


def mode(owner: str, value: object) -> Mode:
    if value not in ("max", "min"):
        refuse(owner, "mode", "'max' or 'min'", value)
    return "max" if value == "max" else "min"


def scope(owner: str, value: object) -> Scope:
    if value not in ("trial", "experiment"):
        refuse(owner, "scope", "'trial' or 'experiment'", value)
    return "trial" if value == "trial" else "experiment"


def tie_break(owner: str, value: object) -> Literal["earliest", "latest"] | tuple[str, Mode]:
    if value in ("earliest", "latest"):
        return "earliest" if value == "earliest" else "latest"
    if isinstance(value, Sequence) and len(value) == 2 and value[1] in ("max", "min"):
        return metric(owner, value[0]), mode(owner, value[1])
    expected = "'earliest', 'latest', or a metric and mode such as ('val_loss', 'min')"
    refuse(owner, "tie_break", expected, value)
