"""One contract for every store, and the ways in which real ones depart from the simple case."""

import errno
import os
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from tune_policies import KeepBest, Mirror, StorageError, TopK, best
from tune_policies.storage import disk, s3_settings
from tune_policies.storage.arrow import ArrowStore, from_arrow
from tune_policies.storage.local import LocalStore
from tune_policies.storage.locations import open_store
from tune_policies.storage.store import no_progress
from tune_policies.text import redact

from support.bare_run import AWKWARD, BareRun, assert_whole, tree
from support.faults import injected


class Plain(LocalFileSystem):
    """A disk behind another scheme. It notes the options that it was given."""

    protocol, cachable, given = ("plainfs", "plainalias"), False, []

    def __init__(self, **options):
        super().__init__()
        self.given.append(options)

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).rpartition("://")[2].replace(os.sep, "/")


class WebHdfsLike(Plain):
    """WebHDFS's RENAME answers false, which fsspec ignores, when the target exists."""

    protocol = "webhdfslike"

    def mv(self, path1, path2, **options):
        if not self.exists(path2):
            super().mv(path1, path2)


for scheme, kind in (("plainfs", Plain), ("plainalias", Plain), ("webhdfslike", WebHdfsLike)):
    fsspec.register_implementation(scheme, kind, clobber=True)


@pytest.fixture(params=["local", "arrow", "plainfs", "webhdfslike", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return open_store(f"{request.getfixturevalue('bucket').uri}/[a]")
    if request.param == "arrow":
        return from_arrow(
            pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()), "[a]"
        )
    return open_store(
        tmp_path / "[a]" if request.param == "local" else f"{request.param}://{tmp_path}/[a]"
    )


@pytest.mark.minimums
def test_the_contract(store, tmp_path):
    assert store.children() == []
    with pytest.raises(FileNotFoundError):
        store.read("missing")
    for data in (b"first", b"2nd"):
        store.write("run-1/[x].json", data)
    store.write("run-10/x", b"other")
    assert (store.read("run-1/[x].json"), store.read("run-1/[x].json", 2)) == (b"2nd", b"2n")
    (tmp_path / "source").write_bytes(b"12345")
    store.receive("run-1/deep/copy", LocalStore(tmp_path), "source", 5, no_progress)
    store.make_empty_folder("run-1/empty")
    assert store.walk("run-1") == {"[x].json": 3, "deep/copy": 5, "empty/": 0}
    assert {(i.name, i.is_folder) for i in store.children("run-1")} == {
        ("[x].json", False),
        ("deep", True),
        ("empty", True),
    }
    store.move("run-1/deep/copy", "moved")
    assert store.read("moved") == b"12345"
    for _ in range(2):
        store.remove("moved")
        store.remove_folder("run-1")
    assert [item.name for item in store.children()] == ["run-10"]


def three_bests(root, *mirrors, **options):
    run = BareRun(root, *mirrors, **options)
    for score in (1, 2, 3):
        checkpoint = run.write("a", score, AWKWARD)
        (run.root / checkpoint[0] / "empty").mkdir()
        run.enter(*checkpoint)
        run.settle()
    assert run.close() == []
    return run


def test_a_move_that_does_nothing_does_not_cost_the_mirror_its_best(tmp_path):
    three_bests(tmp_path / "run", place := f"webhdfslike://{tmp_path}/[m]")
    assert best(place).score == 3
    assert (best(place).download(tmp_path / "model") / "empty").is_dir()
    assert (tmp_path / "run/best/empty").is_dir()


@pytest.mark.parametrize(("code", "folders_only"), [(errno.ENOSYS, False), (errno.ENOTSUP, True)])
def test_a_mounted_bucket(tmp_path, said, code, folders_only):
    """Mountpoint for S3 renames and links nothing. gcsfuse renames no folder."""

    def refuse(event, paths):
        if event == "os.link" or (
            event == "os.rename" and (not folders_only or os.path.isdir(paths.split()[0]))
        ):
            raise OSError(code, os.strerror(code))

    with injected(refuse):
        run = three_bests(tmp_path / "run", tmp_path / "mirror")
    for place in (run.root, tmp_path / "mirror"):
        assert tree(place / "best") == tree(Path(best(place).path))
        assert len(list(place.glob("**/score"))) == 2
    assert said() == []


def test_a_server_that_refuses_the_newer_parts_of_the_protocol(tmp_path, bucket, proxy, said):
    def refuses(method, headers):
        newer = (
            "x-amz-checksum",
            "x-amz-sdk-checksum",
            "x-amz-trailer",
            "if-match",
            "if-none-match",
        )
        return any(name.lower().startswith(newer) for name in headers) and "InvalidArgument"

    proxy.refuses = refuses
    run = BareRun(
        tmp_path / "run", bucket.uri, options={"endpoint_url": proxy.url}, promote="better"
    )
    for score in (1, 2):
        run.save("a", score, {"large": bytes(9_000_000)})
        run.settle()
    assert run.close() == []
    assert (best(bucket.uri).score, len(bucket.generations())) == (2, 1)
    [warning] = said()
    assert "neither locks nor conditional writes" in warning


def test_a_bucket_that_requires_arguments_with_each_request(tmp_path, bucket, proxy):
    def refuses(method, headers):
        is_write = method == "PUT" and "partNumber" not in headers.path
        starts_upload = method == "POST" and headers.path.endswith("?uploads")
        lacks_class = (is_write or starts_upload) and headers[
            "x-amz-storage-class"
        ] != "REDUCED_REDUNDANCY"
        return (lacks_class or headers["x-amz-request-payer"] != "requester") and "AccessDenied"

    proxy.refuses, options = refuses, {"endpoint_url": proxy.url}
    with pytest.raises(StorageError, match="pass extra_args"):
        BareRun(tmp_path / "run", bucket.uri, options=options)
    options |= {
        "extra_args": {"StorageClass": "REDUCED_REDUNDANCY"},
        "requester_pays": True,
        "config": {"user_agent_extra": "mine"},
    }
    run = BareRun(tmp_path / "run", bucket.uri, options=options)
    run.save("a", 1, {"large": bytes(9_000_000)})
    assert run.close() == []
    saved = best(bucket.uri, storage_options=options)
    assert_whole(saved, tmp_path / "model")
    assert "mine" in proxy.requests[-1][2]["User-Agent"]
    assert Path(saved.checkpoint.to_directory(tmp_path / "ray"), "score").read_text() == "1"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"token": {"type": "service"}}, {"token": {"type": "service"}}),
        ({"plainalias": {"a": 1}, "s3": {"key": "k"}, "b": 2}, {"a": 1, "b": 2}),
    ],
)
def test_options_reach_the_file_system(tmp_path, options, expected):
    open_store(f"plainfs://{tmp_path}", options)
    assert Plain.given[-1] == expected


def test_an_option_that_s3_lacks_is_refused():
    for options in (
        {"ServerSideEncryption": "AES256"},
        {"token": {"a": 1}},
        {"extra_args": {"Acl": "x"}},
    ):
        with pytest.raises(ValueError, match="S3"):
            open_store("s3://bucket", options)


@pytest.mark.parametrize(
    "uri", ["file:/abs/a%20b", "file:///abs/a b", "file://localhost/abs/a b", "FILE:///abs/a%20b"]
)
def test_a_file_uri(uri):
    assert open_store(uri).local == Path("/abs/a b").absolute()


def test_an_s3_uri():
    assert s3_settings.parse("s3://bucket/a%20b", {}).prefix == "a b"
    assert s3_settings.host_of("https://minio-1.us-east-1.elb.amazonaws.com")
    assert not s3_settings.host_of("https://s3.us-east-1.amazonaws.com")


@pytest.mark.parametrize(
    "uri",
    [
        "s3://KEY:7/hunter2@bucket/x",
        "s3://KEY:a@hunter2@bucket",
        "sftp://me:a@hunter2@host/x",
        "https://hunter2@host/x",
        "https://host/x?sig=hunter2",
    ],
)
def test_no_secret_survives(uri):
    assert "hunter2" not in redact(f"Cannot open {uri} now") + repr(Mirror(uri))
    policy = KeepBest(
        "a", "max", mirror=[uri, Mirror(uri, storage_options={"password": "hunter2"})]
    )
    assert b"hunter2" not in pickle.dumps(policy)


def test_a_second_download_replaces_the_first_and_spares_other_files(tmp_path):
    run, folder = BareRun(tmp_path / "run"), tmp_path / "model"
    run.save("a", 1, {"shard-1": b"1", "old/shard-2": b"2"})
    run.settle()
    best(run.root).download(folder)
    (folder / "notes.txt").write_text("mine")
    run.save("a", 2, {"shard-1": b"3"})
    run.close()
    best(run.root).download(folder)
    assert tree(folder) == {"score": b"2", "shard-1": b"3", "notes.txt": b"mine"}


def test_a_new_best_that_has_vanished_displaces_nothing(tmp_path, bucket, said):
    run = BareRun(tmp_path, store=open_store(bucket.uri))
    for number, score in enumerate((1, 9)):
        path = f"a/checkpoint_00000{number}"
        if score == 1:
            run.store.write(f"{path}/score", b"1")
        run.enter(path, "a", {"score": score, "training_iteration": number + 1})
        run.settle()
    assert run.close() == []
    assert_whole(saved := best(bucket.uri), tmp_path / "model")
    assert saved.score == 1
    assert "missing or empty" in said()[0]


def test_a_huge_record_is_refused_by_name(tmp_path):
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/best.json").write_bytes(b"[" + b"{}," * 22_000_000 + b"{}]")
    with pytest.raises(StorageError, match=r"best\.json .*larger than the limit"):
        best(tmp_path)


def test_windows_refusal_to_open_is_retried(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert not disk.is_held_open(PermissionError(13, "denied"))
    monkeypatch.setattr(sys, "platform", "win32")
    assert disk.is_held_open(PermissionError(13, "denied"))


def test_a_wait_limit_of_zero_still_writes_the_local_records(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "0")
    run = BareRun(tmp_path)
    run.save("a", 1, {"large": bytes(30_000_000)})
    assert run.close() == []
    assert best(tmp_path).score == 1


@pytest.mark.costly
def test_a_mirror_that_never_answers_does_not_keep_the_process_alive(tmp_path, bucket, proxy):
    script = f"""
from support.bare_run import BareRun
run = BareRun({str(tmp_path)!r}, {bucket.uri!r}, options={{"endpoint_url": {proxy.url!r}}})
print(flush=True), input()
run.save("a", 1, {{"large": bytes(20_000_000), "x": b"", "y": b""}})
assert run.close()
"""
    environment = {**os.environ, "TUNE_POLICIES_WAIT_SECONDS": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        process.stdout.readline()
        proxy.fault = "hang"
        process.communicate(b"\n", timeout=25)  # Under the client's own timeout.
    assert process.returncode == 0


@pytest.mark.parametrize("size", [10, 20_000_000])
def test_checksums_tags_and_metadata_survive_an_upload_and_a_copy(tmp_path, bucket, size):
    extra = {"ChecksumAlgorithm": "SHA256", "Tagging": "team=vision", "Metadata": {"by": "sweep"}}
    (tmp_path / "file").write_bytes(bytes(size))
    bucket.client.upload_file(str(tmp_path / "file"), bucket.name, "source/file")
    target = open_store(bucket.uri, {"extra_args": extra})
    for key, source in (("sent", tmp_path), ("copied", f"{bucket.uri}/source")):
        target.receive(key, open_store(source), "file", size, lambda count: None)
        head = bucket.client.head_object(Bucket=bucket.name, Key=key)
        tags = bucket.client.get_object_tagging(Bucket=bucket.name, Key=key)["TagSet"]
        assert (head["ContentLength"], tags) == (size, [{"Key": "team", "Value": "vision"}])
        assert {name.lower(): value for name, value in head["Metadata"].items()} == {"by": "sweep"}


@pytest.mark.minimums
def test_a_stream_to_s3_is_sent_in_no_more_parts_than_s3_takes(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr("tune_policies.storage.s3._MOST_PARTS", 2)
    (tmp_path / "file").write_bytes(bytes(size := 25_000_000))
    source = ArrowStore(fs.LocalFileSystem(), str(tmp_path))
    open_store(bucket.uri).receive("file", source, "file", size, no_progress)
    head = bucket.client.head_object(Bucket=bucket.name, Key="file")
    assert (head["ContentLength"], head["ETag"][-3:]) == (size, '-2"')


@pytest.mark.parametrize("scores", [(5, 1), (1, 5)])
def test_an_empty_checkpoint_gets_a_warning_whatever_its_rank(tmp_path, said, scores):
    run = BareRun(tmp_path, keep=(TopK(2),))
    run.save("a", scores[0])
    run.settle()
    (tmp_path / "a/checkpoint_000002").mkdir()
    run.enter("a/checkpoint_000002", "a", {"score": scores[1], "training_iteration": 2})
    run.settle()
    run.close()
    assert said() == [
        f"{tmp_path / 'a/checkpoint_000002'} is missing or empty, so it no longer counts."
    ]
    assert best(tmp_path).score == scores[0]
