"""Hiding the secrets in a config, for whatever leaves the experiment: mirrors, trackers, screens.

The experiment's own records keep each config as it was given, as Tune's own files do. A secret is
known by its key, or by its place in a connection string. All other values stay as they are.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tune_policies.core.records.types import Entry
from tune_policies.text import URI_CREDENTIALS, Once

HIDDEN = "<hidden>"

# A key is split into words, so that "hf_token" is a secret and "tokenizer" is not.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r".*(password|passwd|passphrase|secret|credential|(api|access|secret)key)s?")
_CREDENTIAL = {"auth", "authorization", "bearer", "cookie", "creds", "jwt", "pat", "pwd", "sas"}
# The word before "key", "keys", "tokens" or "pass" decides whether that is a credential.
_OWNERS = {
    "access", "account", "admin", "api", "app", "auth", "aws", "client", "db", "encryption", "hf",
    "license", "master", "openai", "private", "secret", "signing", "smtp", "ssh", "subscription",
    "user", "wandb",
}  # fmt: skip
# A token is a credential unless it is one of a vocabulary.
_VOCABULARY = {
    "audio", "blank", "bos", "class", "cls", "delimiter", "end", "eos", "eot", "first", "image",
    "last", "mask", "new", "next", "oov", "pad", "padding", "per", "placeholder", "prefix", "sep",
    "separator", "sos", "special", "start", "stop", "sub", "unk", "unknown", "video",
}  # fmt: skip
# Under a key that ends so, the value only says where a secret is.
_POINTERS = {"dir", "env", "field", "file", "id", "name", "path", "type", "var"}
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])(?=.*[a-zA-Z0-9]{12})[\w+/=.-]{16,}", re.ASCII)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*", re.DOTALL)

# A name and what follows it, as in "password=", '"password": ' and "--password ".
_NAMED = re.compile(r"""(?<![\w.-])(?:([\w.-]+)(?:\s?=\s?|["']: ?)|(--[\w-]+) (?!-))""")
_QUOTED = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\{[^}]*\})""")
# Logins without "://", as Oracle's and Go's drivers write them.
_LOGIN = re.compile(r"(?:\b(?:thin|oci):\w+/|^\w+:(?=[^\s]*@(?:tcp|unix)\())(?P<password>\S+)@")
_SHORTEST_SOUGHT = 6  # A shorter secret would also be found in harmless text.

_once = Once()


def is_secret(key: str, value: object) -> bool:
    """Whether a value under this key is a credential."""
    words = [word.lower() for word in _WORD.findall(key.rpartition("/")[2])]
    if not words or not value or isinstance(value, bool | float) or value == HIDDEN:
        return False
    before, last = ["", *words][-2:]
    if _PASSWORD.fullmatch(last):
        return True
    if isinstance(value, int):
        return False
    if last in _CREDENTIAL or words[-3:] == ["access", "key", "id"]:
        return True
    if last in ("key", "keys", "tokens", "pass") and before in _OWNERS:
        return True
    if not isinstance(value, str):
        return False
    if last.endswith("token"):
        is_vocabulary = before in _VOCABULARY or last.removesuffix("token") in _VOCABULARY
        return not (is_vocabulary or _SPECIAL_TOKEN.fullmatch(value))
    if last in ("key", "sig", "signature", "pass"):
        return last == "sig" or bool(_RANDOM_TEXT.fullmatch(value.replace("%", "")))
    return last not in _POINTERS and any(map(_PASSWORD.fullmatch, words))


class Secrets:
    """Finds the secrets in one config, and hides them there and in whatever quotes the config."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is plain data, as the records hold it."""
        self.keys: set[str] = set()  # Nested ones are joined with "/".
        self._values: set[str] = set()
        self.config: dict[str, Any] = self._hide(config, "")

    def hidden_in(self, value: Any) -> Any:
        """Plain data with these secrets hidden. Tune quotes a config in tags and folder names."""
        if isinstance(value, Mapping):
            return {key: self.hidden_in(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.hidden_in, value))
        if not isinstance(value, str):
            return value
        for secret in sorted(self._values, key=len, reverse=True):
            value = value.replace(secret, HIDDEN)
        # Tune rewrites a value's punctuation there, so the value is also found by its key.
        for name in {re.sub(r"[^\w-]+", "_", n) for key in self.keys for n in key.split("/")}:
            value = re.sub(rf"(?<![a-zA-Z])({re.escape(name)}=)[^,/]*", rf"\1{HIDDEN}", value)
        return value

    def announce(self, run: str | None) -> None:
        """Name the keys in the log, once for each run."""
        if keys := ", ".join(sorted(self.keys)):
            message = 'Outside the experiment, the secrets under these keys become "%s": %s.'
            _once.warn((run, keys), message, HIDDEN, keys)

    def _hide(self, value: Any, path: str) -> Any:
        if is_secret(path, value):
            return self._found(value, path)
        if isinstance(value, Mapping):
            return {
                self._hide_in_text(key, path): self._hide(inner, f"{path}/{key}" if path else key)
                for key, inner in value.items()
            }
        if isinstance(value, list):  # It may be a command line, with a flag before each value.
            return [
                self._found(inner, path)
                if str(flag).startswith("--") and "=" not in flag and is_secret(flag, inner)
                else self._hide(inner, path)
                for flag, inner in zip(["", *value], value, strict=False)
            ]
        return self._hide_in_text(value, path) if isinstance(value, str) else value

    def _hide_in_text(self, text: str, path: str) -> str:
        spans = [*_named_secrets(text)]
        for pattern in (URI_CREDENTIALS, _LOGIN) if "@" in text else ():
            found = pattern.finditer(text)
            spans += [one.span(one.lastgroup or 0) for one in found if one[one.lastgroup or 0]]
        pieces, done = [], 0
        for start, end in sorted(spans):
            if start >= done and text[start:end] != HIDDEN:
                pieces += [text[done:start], self._found(text[start:end], path)]
            done = max(done, end) if text[start:end] != HIDDEN else done
        return "".join([*pieces, text[done:]])

    def _found(self, secret: object, path: str) -> str:
        self.keys.add(path)
        if len(str(secret)) >= _SHORTEST_SOUGHT:
            self._values.add(str(secret))
        return HIDDEN


def _named_secrets(text: str) -> list[tuple[int, int]]:
    """Where the secrets are in text such as "host=db password=x", "a=1;pwd=x" or "?token=x"."""
    spans, at = [], 0
    while (name := _NAMED.search(text, at)) is not None:
        at, key = name.end(), name[1] or name[2]
        if not is_secret(key, "0a" * 8):  # No value would be one, so none need be read.
            continue
        if quoted := _QUOTED.match(text, at):
            start, end = at + 1, quoted.end() - 1
        else:
            lead = text[max(name.start() - 1, 0) : name.start()]
            stops = r"[&#\s]" if lead in ("?", "&") else ";" if ";" in text else r"\s"
            stop = re.compile(stops).search(text, at)
            start, end = at, stop.start() if stop else len(text)
        if is_secret(key, text[start:end]):
            spans.append((start, end))
            at = end
    return spans


def without_secrets(entry: Entry) -> Entry:
    """A checkpoint's label as it may be stored or shown outside its experiment."""
    secrets = Secrets(entry.config)
    texts = Secrets({key: v for key, v in entry.metrics.items() if isinstance(v, str | Mapping)})
    metrics = secrets.hidden_in({**entry.metrics, **texts.config})
    return replace(entry, config=secrets.config, metrics=metrics)
