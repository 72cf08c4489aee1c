import json

import pytest

from tune_policies.cli.main import main


@pytest.fixture
def cli(capsys, caplog):
    """Runs the command, checks its exit status, and gives what it printed or logged."""

    def run(*args, status=0):
        capsys.readouterr()
        caplog.clear()
        try:
            returned = main(list(map(str, args)))
        except SystemExit as leaving:
            returned = leaving.code
        out, err = capsys.readouterr()
        assert returned == status, out + err
        logged = [r.getMessage() + "\n" for r in caplog.records if r.name == "tune_policies"]
        return json.loads(out) if "--json" in args else out + err + "".join(logged)

    return run
