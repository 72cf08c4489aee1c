"""The folders that trials hold in their node's temporary directory."""

import subprocess
import sys
import tempfile

import pytest

from tune_policies.worker import staging
from tune_policies.worker.staging import Staging


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def left_by_a_killed_process(channel=None):
    left = Staging()
    if channel is not None:
        left.hold_for(channel)
    left.remove.detach()
    left._lock.close()
    return left.folder


def test_only_folders_that_no_process_and_no_run_needs_are_removed(monkeypatch):
    script = "from tune_policies.worker import staging; print(staging.new_channel())"
    dead_run = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another node")
        of_another_node, run_elsewhere = left_by_a_killed_process(), staging.new_channel()
    in_use, kept, live_run = Staging(), Staging(), staging.new_channel()
    kept.keep()
    folders = {
        "of another node that shares the directory": of_another_node,
        "in use": in_use.folder,
        "named in an error": kept.folder,
        "still to be stored by this machine's driver": left_by_a_killed_process(live_run),
        "perhaps to be stored by another's": left_by_a_killed_process(run_elsewhere),
    }
    gone = left_by_a_killed_process(), left_by_a_killed_process(dead_run)
    staging.remove_abandoned()
    assert [name for name, folder in folders.items() if not folder.exists()] == []
    assert not any(folder.exists() for folder in gone)

    staging.remove_abandoned(ended=live_run)
    assert sum(folder.exists() for folder in folders.values()) == len(folders) - 1


FULL_DISK = """
import tempfile, pytest
from tune_policies.worker import staging
from tune_policies.worker.capture import stage

def save_as_torch_does(folder):
    try:
        (folder / "weights").write_bytes(bytes(9_000_000))
    except OSError:
        raise RuntimeError("unexpected pos") from None

def broken(folder):
    raise RuntimeError("a fault of the script's")

with pytest.raises(OSError, match="No space left"):
    stage(save_as_torch_does)
with pytest.raises(RuntimeError, match="the script's"):
    stage(broken)
print([staging.can_spare(*asked) for asked in [(3_000_000, 1), (5_000_000, 1), (3_000_000, 2)]])
"""


def test_a_full_disk_is_told_from_a_fault_and_room_is_left_for_every_trial(tmp_path):
    mount = 'mount -t tmpfs -o size=8000000 none "$0" && TMPDIR="$0" exec "$@"'
    small = ["unshare", "-rm", "sh", "-c", mount, str(tmp_path)]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare -rm`, to mount a small disk")
    spare = subprocess.check_output([*small, sys.executable, "-c", FULL_DISK], text=True)
    assert spare.strip() == "[True, False, False]"
