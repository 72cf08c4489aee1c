"""Choosing some of a checkpoint's files by glob patterns, for `files=`.

`*`, `?` and `[...]` stay within one name, and `**` crosses folders, also in `**.json`. A pattern
that matches a folder takes all that is in it. One that starts with `!` takes its matches out again.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tune_policies.core.rules import arguments
from tune_policies.errors import NoMatchError

_MOST_PATTERNS, _LONGEST_PATTERN, _MOST_LISTED = 100, 1000, 30


def patterns(owner: str, given: object) -> tuple[str, ...]:
    """Check one pattern or several, and give each its normal form. None selects every file."""
    if given is None:
        return ()
    listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not 0 < len(listed) <= _MOST_PATTERNS:
        arguments.refuse(
            owner, "files", f"1 to {_MOST_PATTERNS} patterns", f"{len(listed)} of them"
        )
    return tuple(_pattern(owner, one) for one in listed)


def _pattern(owner: str, given: object) -> str:
    text = str(given).strip() if isinstance(given, str) or hasattr(given, "__fspath__") else ""
    path = text.removeprefix("!").strip().replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts or ".." in parts or path.startswith("/") or len(text) > _LONGEST_PATTERN:
        expected = "a glob pattern inside the checkpoint, such as '*.json' or '!*/optimizer.pt'"
        arguments.refuse(owner, "each of files", expected, text[:100] or given)
    parts = [re.sub(r"^\*{2,}(?=[^*])", "**/*", part) for part in parts]  # As in "**.json".
    pattern = "!" * text.startswith("!") + "/".join(parts)
    if re.search(r"[^/!*]\*{2,}[^*]", pattern):
        expected = "written with ** as a folder of its own, as in 'model*/**/*.json'"
        arguments.refuse(owner, "each of files", expected, text[:100])
    return pattern


def select(names: Sequence[str], patterns: Sequence[str]) -> tuple[str, list[str]]:
    """The deepest folder that holds every chosen file, and those files. The folder may be "".

    Raises `NoMatchError` if a pattern adds no file, or if none is left.
    """
    chosen = set(names) if patterns[0].startswith("!") else set()
    for pattern in patterns:
        found = {name for name in names if _matches(pattern.removeprefix("!"), name)}
        if pattern.startswith("!"):
            chosen -= found
        elif found:
            chosen |= found
        else:
            raise _no_match(f"The pattern {pattern!r} matches no file", names)
    if not chosen:
        raise _no_match(f"The patterns {list(patterns)} leave no file", names)
    root = []
    for parts in zip(*(name.split("/")[:-1] for name in chosen), strict=False):
        if len(set(parts)) > 1:
            break
        root.append(parts[0])
    return "/".join(root), sorted(chosen)


def _matches(pattern: str, name: str) -> bool:
    parts = name.split("/")
    reached = {0}  # How many of the name's parts the pattern can have used up so far.
    for piece in pattern.split("/"):
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {
                at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], piece)
            }
        if not reached:
            return False
    return True


def _no_match(problem: str, names: Iterable[str]) -> NoMatchError:
    listed = sorted(names)
    more = f", and {len(listed) - _MOST_LISTED} more" * (len(listed) > _MOST_LISTED)
    return NoMatchError(f"{problem}. The checkpoint has: {', '.join(listed[:_MOST_LISTED])}{more}.")
