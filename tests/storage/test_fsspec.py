"""Schemes other than S3, on real servers that have one connection and no lock."""

import gc
import os
import pickle
import re

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tune_policies import StorageError, best
from tune_policies.storage.arrow import from_arrow
from tune_policies.storage.locations import open_store

from support import file_servers
from support.bare_run import AWKWARD, BareRun, tree
from support.loopback import KEY, SECRET
from support.waiting import until


@pytest.fixture(params=["ftp", "sftp"])
def server(request, tmp_path):
    pytest.importorskip({"ftp": "pyftpdlib", "sftp": "asyncssh"}[request.param])
    (tmp_path / "served").mkdir()
    with getattr(file_servers, request.param)(tmp_path / "served") as served:
        yield served


def test_a_mirror_gets_many_awkward_files_whole_and_keeps_one_generation(tmp_path, server, said):
    files = {**AWKWARD, "big": os.urandom(300_000), **{f"part/{n}": b"p" for n in range(20)}}
    place = f"{server.uri}/models/[a]"
    (tmp_path / "served/models/a").mkdir(parents=True)  # What the name matches as a pattern.
    run = BareRun(tmp_path / "run", place, promote="live")
    run.save("a", 1, files)
    until(lambda: run.idle)
    source = run.save("a", 2, files)
    assert (run.close(), said()) == ([], [])

    saved = best(place)
    assert tree(saved.download(tmp_path / "model")) == tree(source)
    assert saved.path.startswith(f"{place.replace(f'{KEY}:{SECRET}@', '')}/policies/runs/")
    home = tmp_path / "served/models/[a]/policies/runs" / run.id
    assert sum(item.is_dir() for item in home.iterdir()) == 1
    assert (tmp_path / "served/models/a").is_dir()
    with pytest.raises(StorageError, match=r"Use download\(folder\)"):
        _ = saved.checkpoint


def test_a_mirror_outlasts_a_server_that_hangs_up(tmp_path, server):
    run = BareRun(tmp_path / "run", f"{server.uri}/models")
    run.save("a", 1)
    until(lambda: run.idle)
    server.hang_up()
    run.save("a", 2)
    assert run.close() == []
    assert best(f"{server.uri}/models").score == 2


def test_a_lost_connection_is_not_taken_for_an_empty_folder(server):
    store = open_store(server.uri)
    store.write("checkpoint/model", b"w")
    server.hang_up()
    with pytest.raises(OSError) as raised:
        store.walk("checkpoint")
    assert not isinstance(raised.value, FileNotFoundError)
    assert store.walk("checkpoint") == {"model": 1}
    assert store.url("checkpoint").endswith(f":{server.uri.rpartition(':')[2]}/checkpoint")


def test_reading_leaves_no_connection_open(server):
    assert open_store(server.uri).children() == []
    gc.collect()
    assert until(lambda: not server.connected())


def test_a_wrong_password_fails_before_training(tmp_path, server):
    with pytest.raises(StorageError, match=r"Cannot open .*Authentication failed"):
        BareRun(tmp_path / "run", server.uri.replace(SECRET, "wrong"))


def test_tunes_own_file_system_shows_what_a_worker_has_just_written(tmp_path, server):
    filesystem, _ = fsspec.core.url_to_fs(server.uri)
    store = from_arrow(pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), "/runs")
    store.write("first", b"1")
    assert store.walk("") == {"first": 1}
    (tmp_path / "served/runs/second").write_text("22")
    assert store.walk("") == {"first": 1, "second": 2}


class ContainerFirst(MemoryFileSystem):
    """It reads container@account/path as container/path, as Azure's file system does."""

    protocol = "containers"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^\w+://(\w+)@[^/]*", r"\1", path))


@pytest.mark.parametrize("folder", ["", "/digits", "/models/models"])
def test_a_uri_that_spells_its_container_apart_gives_paths_that_open(tmp_path, folder):
    fsspec.register_implementation("containers", ContainerFirst, clobber=True)
    ContainerFirst.store.clear()
    uri = f"containers://models@account.invalid{folder}"
    run = BareRun(tmp_path / "run", uri)
    run.save("a", 1)
    assert run.close() == []
    saved = best(uri)
    assert saved.path.startswith(f"{uri}/policies/runs/")
    assert (pickle.loads(pickle.dumps(saved)).download(tmp_path / "got") / "score").exists()
