"""A small sweep and the command line, for an environment with only the required packages."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import loopback


def main(folder):
    import ray
    from ray import tune

    import tune_policies
    from tune_policies import GlobalThreshold, KeepBest, report

    def train(config):
        for score in (1, 3, 2, 5, 4):
            report(
                {"score": score}, save=lambda to, text=str(score): (to / "model").write_text(text)
            )

    run = tune.RunConfig(
        name="sweep",
        storage_path=str(folder),
        callbacks=[KeepBest("score", "max")],
        stop=GlobalThreshold("score", 5, mode="max"),
        verbose=0,
    )
    tune.Tuner(train, run_config=run).fit()

    ray.shutdown()

    def command(*args):
        program = Path(sys.executable).with_name("tune-policies")
        return json.loads(subprocess.run([program, *args, "--json"], capture_output=True).stdout)

    assert Path(tune_policies.__file__).is_relative_to(sys.prefix)
    assert Path(tune_policies.__file__).with_name("py.typed").exists()
    assert command("fetch", folder / "sweep", folder / "model")["score"] == 5
    assert (folder / "model/model").read_text() == "5"
    assert command("verify", folder / "sweep")["ok"]
    assert "tune-policies[s3]" in command("best", "s3://bucket")["error"]
    example = re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1]
    (folder / "example.py").write_text(example)
    shown = subprocess.check_output([sys.executable, "example.py"], cwd=folder, text=True)
    assert shown.splitlines()[-1].startswith("0.99")
    print(f"{sys.prefix}: the sweep and the command line work")


if __name__ == "__main__":
    loopback.isolate()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
