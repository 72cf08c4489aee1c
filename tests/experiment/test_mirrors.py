import logging
import os
import subprocess
import sys
import threading

import pytest

from tune_policies import StorageError, best
from tune_policies.experiment.writer import background, deliveries
from tune_policies.storage import s3_settings
from tune_policies.storage.locations import open_store, without_secrets
from tune_policies.text import redact

from support import s3
from support.bare_run import AWKWARD, PER_TRIAL, BareRun, assert_whole, tree
from support.loopback import KEY, SECRET
from support.waiting import until

needs_real_server = pytest.mark.skipif(not s3.GIVEN, reason="moto accepts any secret")


@pytest.mark.parametrize("kind", ["path", "file", "memory", "s3", "s3 with a slash", "s3 root"])
def test_each_kind_of_destination_gets_awkward_files_whole(tmp_path, request, kind):
    place = {"path": tmp_path / "a b", "file": (tmp_path / "a b").as_uri()}.get(kind)
    place = place or f"memory://{tmp_path.name}/models"
    if kind.startswith("s3"):
        ending = {"s3": "/a b/é", "s3 with a slash": "/models/", "s3 root": ""}[kind]
        place = request.getfixturevalue("bucket").uri + ending
    run = BareRun(tmp_path / "run", place)
    run.save("a", 1, AWKWARD)
    until(lambda: run.idle)
    source = run.save("a", 2, AWKWARD)
    assert run.close() == []

    saved = best(place)
    assert tree(saved.download(tmp_path / "model")) == tree(source)
    assert (
        len([i for i in open_store(place).children(f"policies/runs/{run.id}") if i.is_folder]) == 1
    )
    with saved.checkpoint.as_directory() as folder:
        assert (tmp_path / folder / "score").read_text() == "2"


@pytest.mark.slow
def test_a_multipart_file_and_over_a_thousand_files(tmp_path, bucket):
    files = {"big": os.urandom(17_000_000), **{f"shards/{n}": b"%d" % n for n in range(1005)}}
    run = BareRun(tmp_path / "run", bucket.uri)
    source = run.save("a", 1, files)
    until(lambda: bucket.listing("policies/best.json"), timeout=200)
    assert tree(best(bucket.uri).download(tmp_path / "model")) == tree(source)
    [big] = [key for key in bucket.listing() if key.endswith("/big")]
    assert "-" in bucket.client.head_object(Bucket=bucket.name, Key=big)["ETag"]

    run.save("a", 2)
    assert run.close() == []
    assert len([key for key in bucket.listing() if "/promotions/" not in key]) == 4


@pytest.mark.costly
def test_a_burst_of_bests_with_many_files_is_copied_once(tmp_path, monkeypatch):
    monkeypatch.setattr(deliveries, "_DELAY_PER_FILE_S", 1)
    files, mirror = {f"shards/{n}": b"w" for n in range(200)}, tmp_path / "mirror"
    run = BareRun(tmp_path / "run", mirror, keep=PER_TRIAL)
    copies = [run.root / "best", run.root / "a/best", mirror / "best"]
    for score in (1, 2):
        run.save("a", score, files)
        until(lambda: run.idle)
    assert best(run.root).score == 2
    assert not any(copy.exists() for copy in copies)
    assert run.close() == []
    assert [(copy / "score").read_text() for copy in copies] == ["2"] * 3

    monkeypatch.setattr(deliveries, "_DELAY_PER_FILE_S", 0.001)
    run = BareRun(tmp_path / "next", tmp_path / "other", keep=PER_TRIAL)
    run.save("a", 1, files)
    until(lambda: all((tmp_path / at / "best").exists() for at in ("next", "next/a", "other")))
    assert run.close() == []


def test_runs_and_neighbours_in_one_bucket_keep_their_files(tmp_path, bucket, said):
    bucket.client.put_object(Bucket=bucket.name, Key="models/notes", Body=b"mine")
    neighbour = BareRun(tmp_path / "neighbour", f"{bucket.uri}/models-2")
    neighbour.save("a", 50)
    neighbour.close()
    before = set(bucket.listing())

    first = BareRun(tmp_path / "first", f"{bucket.uri}/models", promote="live")
    first.save("a", 10)
    until(lambda: first.idle)
    second = BareRun(tmp_path / "second", f"{bucket.uri}/models", promote="live")
    for run, score in [(second, 1), (first, 11), (second, 2)]:
        run.save("a", score)
        until(lambda run=run: run.idle)
        assert best(f"{bucket.uri}/models").score == score

    assert before <= set(bucket.listing())
    scores = {bucket.read(f"models/{one}score") for one in bucket.generations("models/")}
    assert scores == {b"11", b"2"}
    assert said() == []


def test_a_download_starts_again_when_the_best_changes_under_it(tmp_path, bucket):
    run = BareRun(tmp_path / "run", bucket.uri)
    run.save("a", 1, {"only-old": b"x"})
    until(lambda: run.idle)
    saved = best(bucket.uri)
    run.save("a", 2, {"only-new": b"y"})
    run.close()
    assert tree(saved.download(tmp_path / "model")) == {"score": b"2", "only-new": b"y"}
    assert (saved.score, saved.iteration) == (2, 2)


@pytest.mark.parametrize("fault", ["hang", "gone", "503", "half a delete"])
@pytest.mark.costly
def test_through_a_fault_the_old_copy_reads_and_then_the_last_arrives(
    tmp_path, bucket, proxy, fault
):
    run = BareRun(tmp_path / "run", bucket.uri, options={"endpoint_url": proxy.url})
    run.save("a", 1)
    until(lambda: run.idle)
    proxy.fault = fault
    run.save("a", 2)
    proxy.faulted.wait(60)
    if fault in ("gone", "503"):
        until(lambda: any(f.task.error for f in run.writer.deliveries.mirrors.values()))
    assert best(bucket.uri).score == (2 if fault == "half a delete" else 1)
    run.save("a", 3)
    until(lambda: best(run.root).score == 3)
    assert_whole(best(bucket.uri), tmp_path / "during")

    proxy.heal()
    assert run.close() == []
    assert (best(bucket.uri).score, len(bucket.generations())) == (3, 1)


def test_credentials_that_expire_are_read_again(tmp_path, bucket, proxy, monkeypatch, said):
    file = tmp_path / "credentials"
    profile = "[work]\naws_access_key_id={}\naws_secret_access_key=" + SECRET
    file.write_text(profile.format(KEY))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    run = BareRun(
        tmp_path / "run", bucket.uri, options={"profile": "work", "endpoint_url": proxy.url}
    )
    run.save("a", 1)
    until(lambda: run.idle)

    # The server stops taking the key, and for a while the profile holds only a lapsed one.
    file.write_text(profile.format("old"))
    proxy.fault, proxy.lapsed = "expired", (KEY, "old")
    run.save("a", 2)
    until(lambda: "Credential=old/" in proxy.requests[-1][2]["Authorization"])
    assert "The credentials have expired" in said()[0]
    assert best(bucket.uri).score == 1

    proxy.lapsed = ("old",)
    file.write_text(profile.format(KEY))
    assert run.close() == []
    assert best(bucket.uri).score == 2


def test_a_long_wait_at_the_end_shows_progress(tmp_path, bucket, proxy, said, monkeypatch):
    monkeypatch.setattr(background, "_REPORT_EVERY_S", 0.1)
    run = BareRun(tmp_path / "run", bucket.uri, options={"endpoint_url": proxy.url})
    proxy.fault = "hang"
    run.save("a", 1)
    closing = threading.Thread(target=run.close)
    closing.start()
    until(lambda: any("(0 B of 2 B, 0 of 2 files)" in line for line in said(logging.INFO)))
    proxy.heal()
    closing.join()
    assert best(bucket.uri).score == 1


def test_a_restart_aborts_its_own_abandoned_uploads_and_sends_nothing_twice(
    tmp_path, bucket, proxy
):
    run = BareRun(tmp_path / "run", bucket.uri)
    run.save("a", 1)
    run.close()
    [generation] = bucket.generations()
    for key in (generation[:-2] + "x/big", "policies/runs/another/big"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)

    options = {"endpoint_url": proxy.url}
    assert BareRun(run.root, bucket.uri, run_id=run.id, options=options).resume().close() == []
    uploads = bucket.client.list_multipart_uploads(Bucket=bucket.name)["Uploads"]
    assert [upload["Key"] for upload in uploads] == ["policies/runs/another/big"]
    assert not [path for method, path, _ in proxy.requests if method == "PUT" and "score" in path]


def test_a_restart_that_has_lost_its_best_does_not_replace_the_mirrors(tmp_path):
    run = BareRun(tmp_path / "run", tmp_path / "mirror")
    run.save("a", 9)
    run.close()
    again = BareRun(tmp_path / "new disk", tmp_path / "mirror", run_id=run.id)
    again.save("b", 1)
    again.close()
    assert_whole(best(tmp_path / "mirror"), tmp_path / "model")
    assert best(tmp_path / "mirror").score == 9


@needs_real_server
def test_a_wrong_secret_is_named_and_not_shown(tmp_path, bucket):
    with pytest.raises(StorageError, match="The secret key is wrong") as raised:
        BareRun(tmp_path, f"s3://{KEY}:hunter2@{bucket.name}/x")
    assert "hunter2" not in str(raised.value)


def test_a_missing_boto3_names_its_extra():
    script = "import sys; sys.modules['boto3'] = None; import tune_policies as t; t.best('s3://b')"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs boto3, which is not installed" in failed.stderr
    assert "tune-policies[s3]" in failed.stderr


@pytest.mark.parametrize(
    ("uri", "options", "expected"),
    [
        ("s3://b/x/y/", {}, ("x/y", None, {})),
        ("s3://b/a@b:c", {}, ("a@b:c", None, {})),
        (
            "s3://k:s/e+c%3D@b/x?endpoint_override=h:9&scheme=http&region=r",
            {},
            (
                "x",
                "http://h:9",
                {"aws_access_key_id": "k", "aws_secret_access_key": "s/e+c=", "region_name": "r"},
            ),
        ),
        (
            "s3://b",
            {"profile": "p", "client_kwargs": {"endpoint_url": "https://h"}},
            ("", "https://h", {"profile_name": "p"}),
        ),
    ],
)
def test_s3_uris_and_options(uri, options, expected):
    settings = s3_settings.parse(uri, options)
    assert (settings.prefix, settings.endpoint_url, settings.session) == expected
    assert "s/e+c" not in repr(settings) + redact(uri)


def test_an_unknown_s3_option_lists_the_known():
    with pytest.raises(ValueError, match=r"no option 'endpoint'\. Its options are: endpoint_url"):
        open_store("s3://b", {"endpoint": "x"})


def test_options_are_stored_without_credentials():
    secrets = [
        "key",
        "secret",
        "token",
        "aws_access_key_id",
        "account_key",
        "sas_token",
        "password",
    ]
    options = {"gs": {"project": "p", "client": object(), **dict.fromkeys(secrets, "hunter2")}}
    assert without_secrets(options) == {"gs": {"project": "p"}}
