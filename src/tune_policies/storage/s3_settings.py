"""An S3 URI and its options, in the spellings of boto3, s3fs and pyarrow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from tune_policies.text import redact

_URI = re.compile(
    r"s3a?://(?:(?P<key>[^:/@?]*):(?P<secret>[^@]*(?:@[^/@?]*)*)@)?"
    r"(?P<bucket>[\w.-]+)(?:/(?P<prefix>[^?]*))?(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_AWS = re.compile(
    r"s3(-fips|-accelerate)?(\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-\d+)?\.amazonaws\.com(\.cn)?"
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
    "extra_args": ("s3_additional_kwargs", "ExtraArgs"),
    "requester_pays": (),
    "config": ("config_kwargs",),
}
_NAMES = {alias: name for name, aliases in _SPELLINGS.items() for alias in (name, *aliases)}
# Ray's users put these in a URI for pyarrow. They mean nothing here.
_PYARROW_ONLY = {"allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open"}
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class S3Settings:
    bucket: str
    prefix: str
    endpoint_url: str | None
    anonymous: bool
    verify: bool | str | None
    config: Mapping[str, Any] = field(repr=False)  # The arguments of botocore's Config.
    # These go with every request that takes them.
    extra_args: Mapping[str, Any] = field(repr=False)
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
            f"S3 has no option {min(unknown)!r}. Its options are: {', '.join(_SPELLINGS)}. "
            "Put a request's arguments, such as ServerSideEncryption or ACL, in extra_args."
        )
    named = {_NAMES[name]: value for name, value in given.items() if name in _NAMES}
    endpoint, scheme = named.pop("endpoint_url", None), named.pop("scheme", "https")
    config, extra_args = _mapping(named, "config"), _mapping(named, "extra_args")
    if _switch(named.pop("requester_pays", False)) is True:
        extra_args["RequestPayer"] = "requester"
    anonymous, verify = (
        _switch(named.pop("anon", False)) is True,
        _switch(named.pop("verify", None)),
    )
    for name, value in named.items():
        if not isinstance(value, str | None):
            raise ValueError(f"S3's option {name} must be text, got a {type(value).__name__}.")
    return S3Settings(
        bucket=match["bucket"],
        prefix=unquote(match["prefix"] or "").strip("/"),  # pyarrow, and so Tune, unquotes it too.
        endpoint_url=f"{scheme}://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
        anonymous=anonymous,
        verify=verify,
        config=config,
        extra_args=extra_args,
        session=named,
    )


def _switch(value: Any) -> Any:
    return _SWITCHES.get(str(value).lower(), value)


def _mapping(options: dict[str, Any], name: str) -> dict[str, Any]:
    value = options.pop(name, None) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"S3's option {name} must be a dict, got a {type(value).__name__}.")
    return dict(value)


def host_of(endpoint_url: str) -> str:
    """The host that two clients must share to be talking to one server. It is empty for AWS."""
    host = urlsplit(endpoint_url).netloc
    return "" if _AWS.fullmatch(host) else host


def uri_for(path: str, endpoint_url: str | None) -> str:
    """A URI that leads Ray, and this package, to the same server and key."""
    uri = "s3://" + re.sub(r"%(?=[0-9a-fA-F]{2})", "%25", path).replace("?", "%3F").rstrip("/")
    if not endpoint_url:
        return uri
    parts = urlsplit(redact(endpoint_url))
    return f"{uri}?endpoint_override={parts.netloc}&scheme={parts.scheme}"
