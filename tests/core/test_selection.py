from pathlib import Path

import pytest

from tune_policies import Mirror
from tune_policies.core.rules.selection import patterns, select

NAMES = ["notes.txt", "run-7/.hidden", "run-7/config.json", "run-7/optimizer.pt", "run-7/a/b.json"]


@pytest.mark.parametrize(
    ("given", "root", "chosen"),
    [
        (["run-*/*", "!*/optimizer.pt"], "run-7", [1, 2, 4]),
        ("run-7", "run-7", [1, 2, 3, 4]),
        ("*/*.json", "run-7", [2]),
        ("**/*.json", "run-7", [2, 4]),
        ("**.json", "run-7", [2, 4]),
        (["run-**", "!run-7/**.json"], "run-7", [1, 3]),
        ("**/b.json", "run-7/a", [4]),
        (["*.txt", "*/config.*"], "", [0, 2]),
        (["!**/*.pt", "!notes.txt", "!absent"], "run-7", [1, 2, 4]),
        (["run-?", "!**/*.json", "*/a"], "run-7", [1, 3, 4]),
        ([" ./run-7/a/ ", "! run-7\\a\\c"], "run-7/a", [4]),
        (Path("run-7/a"), "run-7/a", [4]),
        ("**/" * 300 + "b.json", "run-7/a", [4]),
    ],
)
def test_what_patterns_choose(given, root, chosen):
    assert select(NAMES, patterns("x", given)) == (root, sorted(NAMES[at] for at in chosen))


@pytest.mark.parametrize("given", ["*.json", ["notes.txt", "*.safetensor"], "!*", ["*.txt", "!n*"]])
def test_patterns_that_match_nothing_list_the_files(given):
    with pytest.raises(ValueError, match=r"no file\. The checkpoint has: notes.txt, run-7/.hidden"):
        select(NAMES, patterns("x", given))


@pytest.mark.parametrize(
    "given", [[], "", "!", "/etc/*", "../*", "run**.json", [None], 3, ["a"] * 101, "a" * 1001]
)
def test_what_is_no_pattern_is_refused_at_once(given):
    with pytest.raises(ValueError, match=r"Mirror: (each of )?files must be"):
        Mirror("m", files=given)
