"""What a server does with a mirror, in an environment that has no Ray, pandas or pyarrow.

The arguments are a mirror's URI, which must hold a group, and a folder to work in.
"""

import importlib.util
import sys
from pathlib import Path

from tune_policies import best, groups, history
from tune_policies.cli.main import main


def serve(mirror, folder):
    saved = best(mirror)
    assert float((saved.download(folder / "one") / "score").read_text()) == saved.score
    assert len(groups(mirror)[0].download(folder / "all", atomic=True)) == 2
    (run,) = history(mirror)
    commands = [
        ["best"],
        ["fetch", str(folder / "two")],
        ["history"],
        ["verify"],
        ["promote", run.run],
    ]
    assert [main([name, mirror, *rest]) for name, *rest in commands] == [0] * 5
    if importlib.util.find_spec("torch"):
        import torch

        from tune_policies.integrations.torch import load_best

        load_best(mirror, model := torch.nn.Linear(1, 1))
        assert model.bias.item() == saved.score


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
