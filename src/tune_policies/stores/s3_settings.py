"""An S3 URI and its options, in the spellings of boto3, s3fs and pyarrow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from tune_policies.text import redact

_URI = re.compile(
    r"s3a?://(?:(?P<key>[^:/@]*):(?P<secret>[^@]*)@)?"
    r"(?P<bucket>[\w.-]+)(?:/(?P<prefix>[^?]*))?(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_SPELLINGS = {
    "endpoint_url": ("endpoint_override",),
    "scheme": (),
    "region_name": ("region",),
    "profile_name": ("profile",),
    "aws_access_key_id": ("key", "access_key"),
    "aws_secret_access_key": ("secret", "secret_key"),
    "aws_session_token": ("token", "session_token"),
    "anon": ("anonymous",),
    "verify": ("tls_ca_file_path",),
}
_NAMES = {alias: name for name, aliases in _SPELLINGS.items() for alias in (name, *aliases)}
# Ray's users put these in a URI for pyarrow. They mean nothing here.
_PYARROW_ONLY = {"allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open"}


@dataclass(frozen=True)
class S3Settings:
    bucket: str
    prefix: str
    endpoint_url: str | None
    anonymous: bool
    verify: bool | str | None
    session: Mapping[str, Any] = field(repr=False)  # The arguments of boto3.Session.


def parse(uri: str, options: Mapping[str, Any]) -> S3Settings:
    match = _URI.fullmatch(uri)
    if match is None:
        raise ValueError(f"{redact(uri)!r} is not an S3 URI. Write s3://bucket/prefix.")
    given = {**options, **options.get("client_kwargs", {}), **dict(parse_qsl(match["query"] or ""))}
    given.pop("client_kwargs", None)
    if match["key"]:
        given.update(key=unquote(match["key"]), secret=unquote(match["secret"]))
    if unknown := given.keys() - _NAMES.keys() - _PYARROW_ONLY:
        raise ValueError(
            f"S3 has no option {min(unknown)!r}. Its options are: {', '.join(_SPELLINGS)}."
        )
    named = {_NAMES[name]: value for name, value in given.items() if name in _NAMES}
    endpoint, scheme = named.pop("endpoint_url", None), named.pop("scheme", "https")
    return S3Settings(
        bucket=match["bucket"],
        prefix=(match["prefix"] or "").strip("/"),
        endpoint_url=f"{scheme}://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
        anonymous=str(named.pop("anon", False)).lower() in ("true", "1"),
        verify=named.pop("verify", None),
        session=named,
    )


def host_of(endpoint_url: str) -> str:
    """What two clients must share to be talking to one server. Empty for AWS."""
    host = urlsplit(endpoint_url).netloc
    return "" if host.endswith(".amazonaws.com") else host


def query_for(endpoint_url: str | None) -> str:
    """The end of a URI that leads Ray, and this package, to the same server."""
    if not endpoint_url:
        return ""
    parts = urlsplit(redact(endpoint_url))
    return f"?endpoint_override={parts.netloc}&scheme={parts.scheme}"
