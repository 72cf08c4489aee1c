"""A prefix in an S3 bucket, through boto3."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, cast

from tune_policies.errors import StorageError, needs_extra
from tune_policies.stores.s3_settings import S3Settings, host_of, query_for
from tune_policies.stores.store import Item, Progress, S3Object, Store

with needs_extra("s3", "An s3:// location"):
    import boto3
    from boto3.exceptions import Boto3Error
    from boto3.s3.transfer import TransferConfig
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_DELETE_LIMIT = 1000
# More threads are no faster, and stall the driver's loop for longer.
_TRANSFER = TransferConfig(max_concurrency=4)
_TRANSFER.max_in_memory_upload_chunks = 4

_CREDENTIALS = "Check the credentials in storage_options, the AWS_* variables or the AWS profile"
_ADVICE = {
    "NoSuchBucket": "The bucket does not exist: create it, or correct its name",
    "SignatureDoesNotMatch": f"The secret key is wrong. {_CREDENTIALS}",
    "InvalidAccessKeyId": f"The access key is unknown. {_CREDENTIALS}",
    "ExpiredToken": f"The credentials have expired. {_CREDENTIALS}",
    "AccessDenied": "Access is denied: these credentials must list, get, put and delete there",
}


class _Connection:
    """A client that is made anew after a failure, so that renewed credentials are picked up."""

    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._client: S3Client | None = None

    def client(self) -> "S3Client":
        with self._lock:
            if self._client is None:
                config = Config(
                    connect_timeout=5,
                    read_timeout=30,
                    retries={"mode": "standard", "total_max_attempts": 3},
                    signature_version=UNSIGNED if self._settings.anonymous else None,
                )
                self._client = boto3.Session(**self._settings.session).client(
                    "s3",
                    endpoint_url=self._settings.endpoint_url,
                    verify=self._settings.verify,
                    config=config,
                )
            return self._client

    def drop(self) -> None:
        self._client = None


class S3Store(Store):
    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        self._bucket = settings.bucket
        self._connection = _Connection(settings)
        self.root = settings.prefix

    def url(self, path: str = "") -> str:
        place = f"s3://{self._bucket}/{self._full(path)}".rstrip("/")
        return place + query_for(self._settings.endpoint_url)

    def open(self, path: str) -> IO[bytes]:
        with self._client(path) as s3:
            body = s3.get_object(Bucket=self._bucket, Key=self._full(path))["Body"]
        return cast(IO[bytes], closing(body))

    def read(self, path: str) -> bytes:
        with self._client(path) as s3:
            return s3.get_object(Bucket=self._bucket, Key=self._full(path))["Body"].read()

    def write(self, path: str, data: bytes) -> None:
        with self._client(path) as s3:
            s3.put_object(Bucket=self._bucket, Key=self._full(path), Body=data)

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        key = self._full(path)
        with self._client(path) as s3:
            origin = source.s3_object(name)
            if origin is not None and origin.host == host_of(s3.meta.endpoint_url):
                # Refused where these credentials cannot read the source: then it is streamed.
                with suppress(ClientError):
                    there: Any = {"Bucket": origin.bucket, "Key": origin.key}
                    s3.copy(there, self._bucket, key, Callback=progress, Config=_TRANSFER)
                    return
            if size < _TRANSFER.multipart_threshold:
                with source.open(name) as file:
                    s3.put_object(Bucket=self._bucket, Key=key, Body=file.read())
                progress(size)
            elif source.local is not None:
                file_name = source.url(name)
                s3.upload_file(file_name, self._bucket, key, Callback=progress, Config=_TRANSFER)
            else:
                with source.open(name) as file:
                    s3.upload_fileobj(file, self._bucket, key, Callback=progress, Config=_TRANSFER)

    def children(self, path: str = "") -> list[Item]:
        start, items = len(self._prefix(path)), []
        for page in self._pages(path, Delimiter="/"):
            for folder in page.get("CommonPrefixes", ()):
                items.append(Item(folder["Prefix"][start:-1], True))
            for file in page.get("Contents", ()):
                items.append(Item(file["Key"][start:], False, file["LastModified"].timestamp()))
        return [item for item in items if item.name]

    def walk(self, path: str) -> dict[str, int]:
        start = len(self._prefix(path))
        # pyarrow marks a folder with an empty object whose key ends in a slash.
        return {o["Key"][start:]: o["Size"] for o in self._objects(path) if o["Key"][-1] != "/"}

    def remove(self, path: str) -> None:
        with self._client(path) as s3:
            s3.delete_object(Bucket=self._bucket, Key=self._full(path))

    def remove_folder(self, path: str) -> None:
        keys: list[Any] = [{"Key": found["Key"]} for found in self._objects(path)]
        with self._client(path) as s3:
            for start in range(0, len(keys), _DELETE_LIMIT):
                batch = keys[start : start + _DELETE_LIMIT]
                answer = s3.delete_objects(
                    Bucket=self._bucket, Delete={"Objects": batch, "Quiet": True}
                )
                # A partly failed delete answers 200.
                if errors := answer.get("Errors"):
                    raise StorageError(
                        f"{len(errors)} files under {self.url(path)} could not be deleted "
                        f"({errors[0].get('Code')})"
                    )

    def abort_uploads(self, prefix: str) -> None:
        prefix = self._full(prefix)
        # The right to list uploads is optional: a lifecycle rule can do this instead.
        with self._client("") as s3, suppress(ClientError):
            # MinIO lists uploads only for an empty prefix or an exact key.
            for asked in (prefix, "") if host_of(s3.meta.endpoint_url) else (prefix,):
                pages = s3.get_paginator("list_multipart_uploads")
                for page in pages.paginate(Bucket=self._bucket, Prefix=asked):
                    for upload in page.get("Uploads", ()):
                        if upload["Key"].startswith(prefix):
                            s3.abort_multipart_upload(
                                Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                            )

    def arrow(self, path: str) -> tuple[Any, str]:
        from pyarrow.fs import S3FileSystem

        with self._client(path) as s3:
            endpoint = s3.meta.endpoint_url
            options: dict[str, Any] = {"anonymous": self._settings.anonymous}
            if host_of(endpoint):
                options.update(endpoint_override=endpoint, region=s3.meta.region_name)
            else:
                headers = s3.head_bucket(Bucket=self._bucket)["ResponseMetadata"]["HTTPHeaders"]
                options.update(region=headers.get("x-amz-bucket-region", s3.meta.region_name))
            # Without options of its own, pyarrow finds and renews the credentials by itself.
            if self._settings.session.keys() - {"region_name"} and (
                found := boto3.Session(**self._settings.session).get_credentials()
            ):
                key, secret, token = found.get_frozen_credentials()[:3]
                options.update(access_key=key, secret_key=secret, session_token=token)
        return S3FileSystem(**options), f"{self._bucket}/{self._full(path)}"

    def s3_object(self, path: str) -> S3Object:
        with self._client(path) as s3:
            return S3Object(host_of(s3.meta.endpoint_url), self._bucket, self._full(path))

    def _prefix(self, path: str) -> str:
        # The slash keeps "run-1" from matching "run-10".
        return f"{self._full(path)}/".lstrip("/")

    def _objects(self, path: str) -> list[Any]:
        return [found for page in self._pages(path) for found in page.get("Contents", ())]

    def _pages(self, path: str, **options: Any) -> list[Any]:
        with self._client(path) as s3:
            pages = s3.get_paginator("list_objects_v2")
            return list(pages.paginate(Bucket=self._bucket, Prefix=self._prefix(path), **options))

    @contextmanager
    def _client(self, path: str) -> Iterator["S3Client"]:
        try:
            yield self._connection.client()
        except (ClientError, BotoCoreError, Boto3Error) as error:
            code = error.response["Error"].get("Code", "") if isinstance(error, ClientError) else ""
            if code == "NoSuchKey":
                raise FileNotFoundError(self.url(path)) from None
            self._connection.drop()
            words = f"{_ADVICE[code]} ({code})" if code in _ADVICE else str(error)
            raise StorageError(f"s3://{self._bucket}: {words}") from None
