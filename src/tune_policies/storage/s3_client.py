"""boto3's client: its settings, its renewal and its errors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tune_policies.errors import StorageError, needs_extra
from tune_policies.storage.s3_settings import S3Settings, host_of

with needs_extra("s3", "An s3:// location"):
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from s3transfer.manager import TransferManager

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CREDENTIALS = "Check the credentials in storage_options, the AWS_* variables or the AWS profile"
_ADVICE = {
    "NoSuchBucket": "The bucket does not exist: create it, or correct its name",
    "SignatureDoesNotMatch": f"The secret key is wrong. {_CREDENTIALS}",
    "InvalidAccessKeyId": f"The access key is unknown. {_CREDENTIALS}",
    "ExpiredToken": f"The credentials have expired. {_CREDENTIALS}",
    "AccessDenied": (
        "Access is denied: these credentials must list, get, put and delete there. If the bucket "
        "requires encryption, an ACL or requester-pays, pass extra_args in storage_options"
    ),
}
_DEFAULTS = {
    "connect_timeout": 5,
    "read_timeout": 30,
    "retries": {"mode": "standard", "total_max_attempts": 3},
}
# Google Cloud Storage and others refuse the CRC32 headers that boto3 adds by default.
_BEYOND_AWS = {
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


def code_of(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, ClientError) else ""


class Connection:
    """A client that is made anew after a failure, so that renewed credentials are picked up."""

    def __init__(self, settings: S3Settings) -> None:
        if unknown := settings.extra_args.keys() - set(TransferManager.ALLOWED_UPLOAD_ARGS):
            known = ", ".join(TransferManager.ALLOWED_UPLOAD_ARGS)
            raise ValueError(f"S3's extra_args has no {min(unknown)!r}. It takes: {known}.")
        if unknown := settings.config.keys() - Config.OPTION_DEFAULTS.keys():
            raise ValueError(f"botocore's Config has no option {min(unknown)!r}.")
        self.settings = settings
        self.is_conditional = True  # This holds until the server refuses a conditional write.
        # Ceph and DigitalOcean Spaces match an ETag only without its quotes.
        self.quotes_tags = True
        self._lock = threading.Lock()
        self._client: S3Client | None = None

    @contextmanager
    def client(self, url: str) -> Iterator["S3Client"]:
        try:
            with self._lock:
                client = self._client = self._client or self._connect()
            yield client
        except (ClientError, BotoCoreError) as error:
            if (code := code_of(error)) in ("NoSuchKey", "404"):
                raise FileNotFoundError(url) from None
            self._client = None
            words = f"{_ADVICE[code]} ({code})" if code in _ADVICE else str(error)
            raise StorageError(f"s3://{self.settings.bucket}: {words}") from None

    def _connect(self) -> "S3Client":
        settings, session = self.settings, boto3.Session(**self.settings.session)

        def connect(defaults: dict[str, Any]) -> "S3Client":
            unsigned = {"signature_version": UNSIGNED} if settings.anonymous else {}
            options: dict[str, Any] = {**_DEFAULTS, **defaults, **unsigned, **settings.config}
            config = Config(**options)
            return session.client(
                "s3", endpoint_url=settings.endpoint_url, verify=settings.verify, config=config
            )

        client = connect(_BEYOND_AWS)
        if not host_of(client.meta.endpoint_url):  # A variable or a profile may name the server.
            client = connect({})
        client.meta.events.register("provide-client-params.s3", self._add_extra_args)
        return client

    def _add_extra_args(self, params: dict[str, Any], model: Any, **_: Any) -> None:
        for name, value in self.settings.extra_args.items():
            if model.input_shape and name in model.input_shape.members:
                params.setdefault(name, value)
