"""Telling whether a value is a credential: by its own form, or by its key and its value."""

import re
from collections.abc import Iterator
from itertools import pairwise

from tune_policies.text import URI_CREDENTIALS

# A key is split into words, so that "hf_token" is a secret and "tokenizer" is not.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r".*(password|passwd|passphrase|secret|credential|(api|access|secret)key)s?")
_CREDENTIAL = {"auth", "authorization", "bearer", "cookie", "creds", "jwt", "pat", "pwd", "sas"}
# After one of these words, "key", "token" and "pass" mean a credential.
_OWNERS = {
    "access", "account", "admin", "api", "app", "auth", "aws", "bearer", "bot", "client", "db",
    "encryption", "github", "hf", "hub", "huggingface", "license", "master", "openai", "private",
    "refresh", "secret", "session", "signing", "slack", "smtp", "ssh", "subscription", "wandb",
}  # fmt: skip
_OWNED = {"key", "keys", "pass", "token", "tokens"}
# Under a key that ends so, the value only says where a secret is, or is about something else.
_POINTERS = {
    "checksum", "column", "dir", "env", "field", "file", "hash", "header", "id", "method", "mode",
    "model", "name", "path", "revision", "type", "url", "var",
}  # fmt: skip
# Any other "token" is a credential, unless it follows one of these words, as a tokenizer's do.
_VOCABULARY = {
    "assistant", "audio", "blank", "bos", "class", "cls", "delimiter", "end", "eos", "eot", "first",
    "image", "init", "initializer", "instance", "last", "mask", "modifier", "new", "next", "oov",
    "pad", "padding", "per", "placeholder", "pooling", "prefix", "sep", "separator", "sos",
    "special", "start", "stop", "sub", "trigger", "unk", "unknown", "video",
}  # fmt: skip
_COUNTS = {"max", "min", "n", "num"}
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|[\w ]*:|\W*", re.DOTALL)
_NAME = re.compile(r"[a-z]+(_[a-z]+)*")
_TOKEN_TEXT = re.compile(r"[\w+/=.%:~-]{16,}", re.ASCII)
_LONG_RUN = re.compile(r"[a-zA-Z0-9]{12}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
# Random text changes between letters and digits, or starts a capital, at about two characters in
# five. A name such as "AutoModelForCausalLM" does so at no more than one in five.
_LEAST_CHANGES = 0.22

# The tokens of common providers, by the prefixes that they publish for this purpose.
_PROVIDERS = re.compile(
    r"""(?<![\w-])(?:
        hf_[A-Za-z0-9]{34}(?!\w)                        # Hugging Face
      | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} # GitHub
      | glpat-[\w-]{20,}                                # GitLab
      | (?:AKIA|ASIA)[0-9A-Z]{16}(?![A-Za-z0-9])        # AWS
      | AIza[\w-]{35} | ya29\.[\w-]{30,}                # Google
      | xox[abeprs]-\d[\w-]{10,}                        # Slack
      | (?<=hooks\.slack\.com/services/)[\w/]{20,}
      | dapi[0-9a-f]{32}                                # Databricks
      | wandb_v1_\w{30,} | pypi-AgE[\w-]{30,} | sk-(?:proj|ant|svcacct)-[\w-]{30,}
      | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+              # A JSON web token
    )""",
    re.ASCII | re.VERBOSE,
)
# Ordinary names start so too, as "sk-learn" does. So the rest must also look random.
_PREFIXED = re.compile(
    r"(?<![\w-])(?:hf_|sk-|sk_live_|gh[pousr]_|gsk_|r8_|npm_|nvapi-|xai-)(?P<rest>[\w-]{16,})",
    re.ASCII,
)
_SCHEME = re.compile(r"\b(?:Bearer|Basic|Token) (?P<rest>[\w+/=.~-]{16,})", re.ASCII | re.I)
_PRIVATE_KEY = re.compile(r"BEGIN [A-Z ]{0,20}PRIVATE KEY-+(?:\s|\\n)*(?P<rest>\w[\w+/=\s\\]{15,})")
# Logins without "://", as Oracle's and Go's drivers write them.
_LOGIN = re.compile(r"(?:\b(?:thin|oci):\w+/|^\w+:(?=[^\s]*@(?:tcp|unix)\())(?P<password>\S+)@")

Span = tuple[int, int]


def looks_random(value: object) -> bool:
    """Whether a value is a text that looks generated, and not like words or a name."""
    if not (isinstance(value, str) and _TOKEN_TEXT.fullmatch(value) and _LONG_RUN.search(value)):
        return False
    runs = re.findall(r"[a-zA-Z0-9]+", value)
    changes = sum(len(_PIECE.findall(run)) - 1 for run in runs)
    return changes >= _LEAST_CHANGES * sum(map(len, runs))


def tokens_in(text: str) -> Iterator[Span]:
    """Where a text has a provider's token or a private key, whatever key it is under."""
    yield from (found.span() for found in _PROVIDERS.finditer(text))
    yield from (found.span() for found in _PREFIXED.finditer(text) if looks_random(found["rest"]))
    yield from (found.span("rest") for found in _SCHEME.finditer(text) if _is_token(found["rest"]))
    yield from (found.span("rest") for found in _PRIVATE_KEY.finditer(text))


def passwords_in(text: str) -> Iterator[Span]:
    """Where a text has the password of a URL, or of a login to a database."""
    for pattern in (URI_CREDENTIALS, _LOGIN) if "@" in text else ():
        found = pattern.finditer(text)
        yield from (one.span(one.lastgroup or 0) for one in found if one[one.lastgroup or 0])


def is_secret(path: str, value: object) -> bool:
    """Whether the value under a key is a credential. `path` joins nested keys with "/"."""
    if not value or isinstance(value, bool | float):
        return False
    words = _words(path)
    last = words[-1] if words else ""
    if isinstance(value, int):
        return bool(_PASSWORD.fullmatch(last)) and words[0] not in _COUNTS
    if names_a_credential(path):
        # A dict or a list is hidden whole only if the key's last word is the telling one.
        is_last = last in _CREDENTIAL | _OWNED or _PASSWORD.fullmatch(last)
        return isinstance(value, str) or bool(is_last)
    if not isinstance(value, str):
        return False
    if last.endswith("token"):
        is_a_word = not _VOCABULARY.isdisjoint([*words[-2:], last.removesuffix("token")])
        return not _SPECIAL_TOKEN.fullmatch(value) and (not is_a_word or _is_token(value))
    if words[-2:] == ["user", "key"]:  # It may also be the name of a column, such as "user_id".
        return not _NAME.fullmatch(value)
    if last in ("key", "sig", "signature", "pass"):
        return last == "sig" or _is_token(value)
    # As in "token_prod", and in {"tokens": {"hf": ...}}.
    near = {*words, *_words(path.rpartition("/")[0])[-1:]}
    return bool(near & (_OWNED | _CREDENTIAL)) and last not in _POINTERS and looks_random(value)


def names_a_credential(path: str) -> bool:
    """Whether a key says by itself that its value is a credential."""
    words = _words(path)
    if words[-3:] == ["access", "key", "id"]:
        return True
    if words[-1:] in (["hash"], ["url"]):  # A password's hash and a secret address are secret too.
        return any(map(_PASSWORD.fullmatch, words))
    if not words or words[-1] in _POINTERS:
        return False
    return (
        words[-1] in _CREDENTIAL
        or words[-2:] == ["user", "pass"]
        or any(map(_PASSWORD.fullmatch, words))
        or any(owner in _OWNERS and word in _OWNED for owner, word in pairwise(words))
    )


def _words(path: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(path.rpartition("/")[2])]


def _is_token(value: str) -> bool:
    """A looser test than `looks_random`, for a value whose key already suggests a credential."""
    is_long = _TOKEN_TEXT.fullmatch(value) and _LONG_RUN.search(value)
    return bool(is_long and re.search(r"\d", value)) or looks_random(value)
