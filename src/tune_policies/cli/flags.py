"""`KeepBest`'s settings as flags, for `tune-policies run` and `replay`. This imports no Ray."""

import argparse
import shlex
from collections.abc import Sequence
from typing import Any, NoReturn

from tune_policies.rules.promote import PROMOTE

FLAGS_VARIABLE = "TUNE_POLICIES_FLAGS"
STARTED_VARIABLE = "TUNE_POLICIES_STARTED"  # A file to make once Tune has started.
CALLBACK = "tune_policies.plugins.attach.FromEnvironment"


def _tie_break(text: str) -> str | tuple[str, str]:
    metric, colon, mode = text.rpartition(":")
    return (metric, mode) if colon else text


def _seconds_or_none(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


_RULES: dict[str, dict[str, Any]] = {
    "metric": {"help": "the reported value to rank by"},
    "mode": {"choices": ("max", "min"), "help": "which way is better"},
    "k": {"type": int, "help": "how many to keep"},
    "scope": {
        "choices": ("trial", "experiment"),
        "help": "K of each trial (the default), or K in all",
    },
    "min_delta": {"type": float, "metavar": "GAIN", "help": "save only for a larger gain"},
    "warmup": {"type": int, "metavar": "N", "help": "ignore scores up to this iteration"},
    "recovery_iterations": {"type": int, "metavar": "N", "help": "also save every N iterations"},
    "recovery_seconds": {
        "type": _seconds_or_none,
        "metavar": "S",
        "help": "also save after S seconds without a save (600), or none",
    },
    "hold_seconds": {"type": float, "metavar": "S", "help": "hold a new best before writing it"},
    "tie_break": {"type": _tie_break, "metavar": "RULE", "help": "earliest, latest or METRIC:MODE"},
    "over": {"metavar": "KEY", "help": "group the trials that differ only in this config key"},
    "repeats": {"type": int, "metavar": "N", "help": "how many trials make a group full"},
    "per_trial": {"type": int, "metavar": "N", "help": "the most that one trial has in the top K"},
    "max_bytes": {"metavar": "SIZE", "help": "a budget for the checkpoints, such as 20GB"},
    "stop_at": {"type": float, "metavar": "SCORE", "help": "stop every trial once one reaches it"},
}
_DELIVERY: dict[str, dict[str, Any]] = {
    "mirror": {"action": "append", "metavar": "PLACE", "help": "a path or URI that gets the best"},
    "promote": {"choices": PROMOTE, "help": "when the mirror's best.json moves to this run"},
    "no_best_dir": {"action": "store_true", "help": "keep no plain best/ folder"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{FLAGS_VARIABLE}: {message}.")


def add_flags(parser: argparse.ArgumentParser, *, delivery: bool) -> None:
    for name, options in (_RULES | (_DELIVERY if delivery else {})).items():
        parser.add_argument(_flag(name), default=argparse.SUPPRESS, **options)


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were typed, by `KeepBest`'s names."""
    return {name: value for name, value in vars(args).items() if name in _RULES | _DELIVERY}


def to_text(settings: dict[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        for one in value if isinstance(value, list) else [value]:
            text = ":".join(one) if isinstance(one, tuple) else one
            words.append(_flag(name) if one is True else f"{_flag(name)}={text}")
    return shlex.join(words)


def from_text(text: str) -> dict[str, Any]:
    parser = _Parser(add_help=False)
    add_flags(parser, delivery=True)
    words: Sequence[str] = shlex.split(text)
    return given(parser.parse_args(words))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
