"""Which values of a config are secrets, and that nothing else is touched."""

import pytest

from tune_policies import best, promote
from tune_policies.core.records.plain import with_live_values
from tune_policies.core.records.secrets import Secrets

from support.bare_run import BareRun, tree

SECRET_KEYS = """api_key apiKey APIKEY WANDB_API_KEY hf_token token auth_token accessToken password
    db_password PGPASSWORD db_pass client_secret aws_secret_access_key aws_access_key_id passphrase
    private_key credentials Authorization X-Api-Key secret_key_base api_key_2 wandb.api_key"""
HARMLESS_KEYS = """max_tokens pad_token eos_token mask_token tokenizer tokenizer_name sort_key key
    label_key author monkey keyword password_file secret_name token_type forward_pass header"""


@pytest.mark.parametrize("key", SECRET_KEYS.split())
def test_a_secret_is_known_by_its_key(key):
    found = Secrets({"outer": {key: "abc", "lr": 0.1}})
    assert found.config == {"outer": {key: "<hidden>", "lr": 0.1}}
    assert found.keys == {f"outer/{key}"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "accuracy") for key in HARMLESS_KEYS.split()),
        ("use_auth_token", True),
        ("api_key", None),
        ("token", 5),
        ("think_token", "<think>"),
        ("secret_dim", 100),
        ("corpus", "https://data.invalid/books?author=tolstoy&max_tokens=512&sort_key=year"),
        ("image", "docker://pytorch:2.6@sha256:0123abcd"),
        ("code", "git+https://git.invalid/a/b.git@v1"),
        ("data", "abfss://models@account.dfs.core.windows.net/digits"),
        ("server", "http://host:8080/people/a@b"),
        ("flags", ["--pad-token", "x", "--key=year"]),
    ],
)
def test_a_harmless_value_stays_as_it_is(key, value):
    found = Secrets({key: value})
    assert (found.config, found.keys) == ({key: value}, set())


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://app:{}@db.invalid/x",
        "redis://:{}@db.invalid:6379/0",
        "https://{}@git.invalid/a.git",
        "jdbc:sqlserver://db.invalid:1433;user=app;password={};encrypt=true",
        "jdbc:oracle:thin:app/{}@db.invalid:1521/x",
        "app:{}@tcp(db.invalid:3306)/x",
        "host=db.invalid password={} user=app",
        "host=db.invalid password='{}' user=app",
        "Driver=x;Pwd={};Uid=app",
        "AccountName=a;AccountKey={};EndpointSuffix=invalid",
        "https://a.invalid/x?sv=2024&sig={}&se=2030",
        "https://a.invalid/x?X-Amz-Signature={}",
        "python a.py --api-key {} --epochs 3",
        '[{{"user": "app", "password": "{}"}}]',
        "Login(user='app', password='{}')",
    ],
)
def test_only_the_secret_in_a_connection_string_is_hidden(text):
    hidden = Secrets({"db": [text.format("0made1up2secret3x")]}).config
    assert hidden == {"db": [text.format("<hidden>")]}
    assert Secrets(hidden).keys == set()


def test_a_secret_is_hidden_where_tune_quotes_the_config():
    found = Secrets({"db": "mysql://a:p.w!x@h", "hf_token": "hf_madeup", "args": ["--token", "t"]})
    assert found.config["args"] == ["--token", "<hidden>"]
    folder = "/runs/train_0_db=mysql_a_p_w_x_h,lr=0.1/checkpoint_000001 by hf_madeup"
    assert (
        found.hidden_in(folder) == "/runs/train_0_db=<hidden>,lr=0.1/checkpoint_000001 by <hidden>"
    )


def test_tune_gets_the_real_config_for_a_record_that_an_earlier_release_rewrote():
    live = {"db": "mysql://a:pw@h/x", "lr": 1}
    assert with_live_values({"db": "mysql://h/x", "lr": 2}, live) == {**live, "lr": 2}


def test_secrets_stay_in_the_experiment(cli, tmp_path, said):
    config = {"lr": 0.1, "hf_token": "hf_madeup", "db": "host=h password=madeup2"}
    run = BareRun(tmp_path / "run", tmp_path / "mirror")
    for score in (1, 2):
        path, trial, result = run.write("a", score)
        run.enter(
            path, trial, {**result, "config": config, "experiment_tag": "0_hf_token=hf_madeup"}
        )
    run.core.stopped("it was asked to")
    run.close()
    assert best(tmp_path / "run").config == config
    promote(best(tmp_path / "run"), tmp_path / "by-hand")
    assert said() == [
        'Outside the experiment, the secrets under these keys become "<hidden>": db, hf_token.'
    ]
    for mirror in (tmp_path / "mirror", tmp_path / "by-hand"):
        assert best(mirror).config == {
            "lr": 0.1,
            "hf_token": "<hidden>",
            "db": "host=h password=<hidden>",
        }
        assert b"madeup" not in b"".join(tree(mirror).values())
    for words in (["best"], ["best", "--json"], ["ls", "--csv"]):
        assert "madeup" not in str(cli(*words, tmp_path / "run"))
