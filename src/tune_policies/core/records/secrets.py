"""Hiding the secrets in a config, for whatever leaves the experiment: mirrors, trackers, screens.

The experiment's own records keep each config as it was given, as Tune's own files do.
`credentials.py` says what counts as a secret. All other values stay as they are.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tune_policies.core.records import credentials
from tune_policies.core.records.credentials import Span, is_secret, looks_random
from tune_policies.core.records.types import Entry
from tune_policies.text import Once

HIDDEN = "<hidden>"

# A name and what follows it, as in "password=", '"password": ' and "--password ".
_NAMED = re.compile(r"""(?<![\w.-])(?:([\w.-]+)(?:\s?=\s?|["']: ?)|(--[\w-]+) (?!-))""")
_QUOTED = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\{[^}]*\})""")
# A line of YAML, or an HTTP header, which may be in quotes.
_FIELD = re.compile(
    r"""(?:^[ \t]*(?:- )?|["'])(?P<name>[\w.-]+): +["']?(?:(?:Bearer|Basic|Token) )?"""
    r"""(?P<value>[^\s"'][^\r\n"']*)""",
    re.MULTILINE,
)
_FLAG = re.compile(r"--[\w.-]+")
_PLACEHOLDER_STARTS = "${<*"
_SHORTEST_SOUGHT = 6  # A shorter secret would also be found in harmless text.

_once = Once()


class Secrets:
    """Finds the secrets in one config, and hides them there and in whatever quotes the config."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is plain data, as the records hold it."""
        self.keys: set[str] = set()  # Nested ones are joined with "/".
        # The texts that are credentials wherever they appear, also in a file, each with its key.
        self.credentials: dict[str, str] = {}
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

    def _hide(self, value: Any, path: str, name: object = None) -> Any:
        """`name` is a neighbour that may say what the value is, as the flag before it does."""
        hidden = value
        if isinstance(value, str):
            hidden = self._hide_in_text(value, path)
        elif isinstance(value, Mapping):
            hidden = self._hide_in_dict(value, path)
        elif isinstance(value, list):
            names = _names_in(value)
            hidden = [self._hide(one, path, by) for one, by in zip(value, names, strict=True)]
        for key in (path, name) if isinstance(name, str) else (path,):
            if value != HIDDEN and is_secret(key, value):
                self._note_if_generated(key, value, path)
                return self._found(value, path)
        return hidden

    def _hide_in_dict(self, value: Mapping[str, Any], path: str) -> dict[str, Any]:
        # As in {"name": "HF_TOKEN", "value": ...}.
        name = next((inner for key, inner in value.items() if key.lower() in ("name", "key")), None)
        return {
            self._hide_in_text(key, path): self._hide(
                inner, f"{path}/{key}" if path else key, name if key.lower() == "value" else None
            )
            for key, inner in value.items()
        }

    def _hide_in_text(self, text: str, path: str) -> str:
        spans = sorted(self._spans_in(text, path), key=lambda span: (span[0], -span[1]))
        pieces, done = [], 0
        for start, end in spans:
            if text[start:end] != HIDDEN:
                if start >= done:
                    pieces += [text[done:start], self._found(text[start:end], path)]
                done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _spans_in(self, text: str, path: str) -> Iterator[Span]:
        for start, end in credentials.tokens_in(text):
            # A file may break the lines of a private key in its own way, so one line is sought.
            self.credentials[max(re.split(r"\s|\\n", text[start:end]), key=len)] = path
            yield start, end
        for start, end in credentials.passwords_in(text):
            if looks_random(text[start:end]):
                self.credentials[text[start:end]] = path
            # A password such as "postgres" counts in a file only with the signs around it.
            elif text[start - 1] == ":" and text[start] not in _PLACEHOLDER_STARTS:
                self.credentials[text[start - 1 : end + 1]] = path
            yield start, end
        for key, (start, end) in _named_secrets(text):
            self._note_if_generated(key, text[start:end], path)
            yield start, end

    def _note_if_generated(self, key: str, value: Any, path: str) -> None:
        if credentials.names_a_credential(key) and looks_random(value):
            self.credentials[value] = path

    def _found(self, secret: object, path: str) -> str:
        self.keys.add(path)
        if len(str(secret)) >= _SHORTEST_SOUGHT:
            self._values.add(str(secret))
        return HIDDEN


def _names_in(items: list[Any]) -> list[str | None]:
    """For each item of a list, the item before it if that names it, and otherwise None."""
    if len(items) == 2 and isinstance(name := items[0], str):  # As in ("api_key", ...).
        # Two column names, such as "password" and "label", are not a key and its secret.
        is_clear = not name.isalpha() and credentials.names_a_credential(name) and "=" not in name
        if is_clear or looks_random(items[1]):
            return [None, name]
    flags = (one if isinstance(one, str) and _FLAG.fullmatch(one) else None for one in items)
    return [None, *flags][:-1]


def _named_secrets(text: str) -> Iterator[tuple[str, Span]]:
    """The secrets in text such as "host=db password=x", "a=1;pwd=x" or "?token=x", by name."""
    for field in _FIELD.finditer(text):
        # A prompt has such lines too, but their values are sentences.
        if " " not in (value := field["value"].rstrip()) and is_secret(field["name"], value):
            yield field["name"], (field.start("value"), field.start("value") + len(value))
    at = 0
    while (name := _NAMED.search(text, at)) is not None:
        at, key = name.end(), name[1] or name[2]
        # This name cannot mark a secret, so its value need not be read.
        if not is_secret(key, "0a" * 8):
            continue
        if quoted := _QUOTED.match(text, at):
            start, end = at + 1, quoted.end() - 1
        else:
            lead = text[max(name.start() - 1, 0) : name.start()]
            stops = r"[&#\s]" if lead in ("?", "&") else ";" if ";" in text else r"\s"
            stop = re.compile(stops).search(text, at)
            start, end = at, stop.start() if stop else len(text)
        if is_secret(key, text[start:end]):
            yield key, (start, end)
            at = end


def public_tags(tags: Mapping[str, str], config: Mapping[str, Any] | None = None) -> dict[str, str]:
    """A mirror's tags with their own secrets hidden, and those that they quote from `config`."""
    secrets = Secrets(tags)
    secrets.announce(None)
    return dict(Secrets(config or {}).hidden_in(secrets.config))


def without_secrets(entry: Entry) -> Entry:
    """A checkpoint's label as it may be stored or shown outside its experiment."""
    secrets = Secrets(entry.config)
    texts = Secrets({key: v for key, v in entry.metrics.items() if isinstance(v, str | Mapping)})
    metrics = secrets.hidden_in({**entry.metrics, **texts.config})
    return replace(entry, config=secrets.config, metrics=metrics)
