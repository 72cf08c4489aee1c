"""A prefix in an S3 bucket, through boto3."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from typing import IO, TYPE_CHECKING, Any, cast

from tune_policies.errors import StorageError, needs_extra
from tune_policies.runtime.threads import DaemonPool
from tune_policies.storage.s3_client import Connection, code_of
from tune_policies.storage.s3_settings import S3Settings, host_of, uri_for
from tune_policies.storage.store import (
    Item,
    Progress,
    S3Object,
    Store,
    each,
    read_up_to,
    with_empty_folders,
)

with needs_extra("s3", "An s3:// location"):
    import boto3
    from boto3.s3.transfer import ProgressCallbackInvoker
    from botocore.exceptions import ClientError
    from s3transfer.manager import TransferConfig, TransferManager

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_DELETE_LIMIT = 1000
_MOST_PARTS = 10_000
# More threads are no faster, and stall the driver's loop for longer.
_TRANSFER = TransferConfig(max_request_concurrency=4, max_in_memory_upload_chunks=4)
_HEADERS = {
    "CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType",
    "Expires", "Metadata",
}  # fmt: skip
_CHANGED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_REFUSED = ("NotImplemented", "InvalidArgument", "InvalidRequest", "ExcessHeaderValues")


class S3Store(Store):
    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        self._bucket = settings.bucket
        self._connection = Connection(settings)
        self.root = settings.prefix

    def url(self, path: str = "") -> str:
        return uri_for(f"{self._bucket}/{self._full(path)}", self._settings.endpoint_url)

    def open(self, path: str) -> IO[bytes]:
        with self._client(path) as s3:
            body = s3.get_object(Bucket=self._bucket, Key=self._full(path))["Body"]
        return cast(IO[bytes], closing(body))

    def read(self, path: str, limit: int | None = None) -> bytes:
        with self._client(path), self.open(path) as body:
            return read_up_to(body, limit)

    def write(self, path: str, data: bytes) -> None:
        with self._client(path) as s3:
            s3.put_object(Bucket=self._bucket, Key=self._full(path), Body=data)

    def version(self, path: str) -> str | None:
        with suppress(FileNotFoundError), self._client(path) as s3:
            return s3.head_object(Bucket=self._bucket, Key=self._full(path))["ETag"]
        return None

    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        connection = self._connection
        for quoted in (connection.quotes_tags, not connection.quotes_tags):
            if not connection.is_conditional:
                break
            tag = version and (version if quoted else version.strip('"'))
            if self._put_if(path, data, {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}):
                connection.quotes_tags = quoted
                return True
            if connection.is_conditional and (version is None or self.version(path) != version):
                return False
        return not connection.is_conditional and super().write_if(path, data, version)

    def excludes_writers(self, path: str) -> bool:
        if self.write_if(path, b"", '"0"') or self.write_if(path, b"", None):
            return False
        # A server that refuses a right condition too could never be written to.
        if not self.write_if(path, b"", self.version(path)):
            self._connection.is_conditional = False
        return self._connection.is_conditional

    def _put_if(self, path: str, data: bytes, condition: Any) -> bool:
        with self._client(path) as s3:
            try:
                s3.put_object(Bucket=self._bucket, Key=self._full(path), Body=data, **condition)
            except ClientError as error:
                if code_of(error) in _REFUSED:
                    self._connection.is_conditional = False
                elif code_of(error) not in _CHANGED:
                    raise
                return False
        return True

    def _transfer_args(self, *, is_copy: bool) -> dict[str, Any]:
        """The extra arguments for the transfer manager, which needs them itself to carry each
        part's checksum along.
        """
        given = dict(self._settings.extra_args)
        if not is_copy:
            return given
        # S3 gives a copy its source's headers and tags, unless it is told to replace them.
        if given.keys() & _HEADERS:
            given["MetadataDirective"] = "REPLACE"
        if "Tagging" in given:
            given["TaggingDirective"] = "REPLACE"
        return {k: v for k, v in given.items() if k in TransferManager.ALLOWED_COPY_ARGS}

    def receive(self, path: str, source: Store, name: str, size: int, progress: Progress) -> None:
        # s3transfer makes the parts larger for a large file, but cannot tell the size of a stream.
        key, config = self._full(path), copy.copy(_TRANSFER)
        config.multipart_chunksize = max(config.multipart_chunksize, -(-size // _MOST_PARTS))
        with self._client(path) as s3:

            def transfer(method: Callable[..., Any], what: object) -> None:
                # boto3's upload_file is not used, since with awscrt installed it may ignore the
                # endpoint.
                told = [ProgressCallbackInvoker(progress)]
                pool: Any = DaemonPool
                with TransferManager(s3, config, executor_cls=pool) as manager:
                    extra = self._transfer_args(is_copy=method is TransferManager.copy)
                    method(manager, what, self._bucket, key, extra, told).result()

            origin = source.s3_object(name)
            if origin is not None and origin.host == host_of(s3.meta.endpoint_url):
                # The server refuses the copy if these credentials cannot read the source. The file
                # is then streamed.
                with suppress(ClientError):
                    transfer(TransferManager.copy, {"Bucket": origin.bucket, "Key": origin.key})
                    return
            with source.open(name) as file:
                # A local file is passed by name, so that it is not buffered.
                if size >= config.multipart_threshold:
                    transfer(TransferManager.upload, source.url(name) if source.local else file)
                    return
                s3.put_object(Bucket=self._bucket, Key=key, Body=file.read())
            if size:
                progress(size)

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
        sizes = {found["Key"][start:]: found["Size"] for found in self._objects(path)}
        # pyarrow marks a folder with an empty object whose key ends in a slash.
        files = {name: size for name, size in sizes.items() if name and name[-1] != "/"}
        return with_empty_folders(files, (name[:-1] for name in sizes.keys() - files.keys()))

    def make_empty_folder(self, path: str) -> None:
        self.write(f"{path.rstrip('/')}/", b"")

    def remove(self, path: str) -> None:
        self._delete(self._full(path))

    def remove_folder(self, path: str) -> None:
        keys = [found["Key"] for found in self._objects(path)]
        for start in range(0, len(keys), _DELETE_LIMIT):
            batch = keys[start : start + _DELETE_LIMIT]
            with self._client(path) as s3:
                try:
                    answer = s3.delete_objects(
                        Bucket=self._bucket,
                        Delete={"Objects": [{"Key": key} for key in batch], "Quiet": True},
                    )
                except ClientError:
                    # This request always has a checksum, which some servers refuse or lack.
                    each(self, self._delete, batch)
                    continue
            # S3 answers with status 200 even if some of the deletes have failed.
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

        from tune_policies.storage.as_arrow import as_arrow

        settings, full = self._settings, f"{self._bucket}/{self._full(path)}"
        for_reading = settings.extra_args.keys() & {"RequestPayer", "SSECustomerKey"}
        if settings.verify not in (None, True) or settings.config or for_reading:
            return as_arrow(S3Store, settings, self._bucket), full  # pyarrow has no such options.
        with self._client(path) as s3:
            endpoint = s3.meta.endpoint_url
            options: dict[str, Any] = {"anonymous": settings.anonymous}
            if host_of(endpoint):
                options.update(endpoint_override=endpoint, region=s3.meta.region_name)
            else:
                headers = s3.head_bucket(Bucket=self._bucket)["ResponseMetadata"]["HTTPHeaders"]
                options.update(region=headers.get("x-amz-bucket-region", s3.meta.region_name))
            # Without options of its own, pyarrow finds and renews the credentials by itself.
            if settings.session.keys() - {"region_name"} and (
                found := boto3.Session(**settings.session).get_credentials()
            ):
                key, secret, token = found.get_frozen_credentials()[:3]
                options.update(access_key=key, secret_key=secret, session_token=token)
        return S3FileSystem(**options), full

    def s3_object(self, path: str) -> S3Object:
        with self._client(path) as s3:
            return S3Object(host_of(s3.meta.endpoint_url), self._bucket, self._full(path))

    def _delete(self, key: str) -> None:
        with self._client("") as s3:
            s3.delete_object(Bucket=self._bucket, Key=key)

    def _prefix(self, path: str) -> str:
        # The slash keeps "run-1" from matching "run-10".
        return f"{self._full(path)}/".lstrip("/")

    def _objects(self, path: str) -> list[Any]:
        return [found for page in self._pages(path) for found in page.get("Contents", ())]

    def _pages(self, path: str, **options: Any) -> list[Any]:
        with self._client(path) as s3:
            pages = s3.get_paginator("list_objects_v2")
            return list(pages.paginate(Bucket=self._bucket, Prefix=self._prefix(path), **options))

    def _client(self, path: str) -> AbstractContextManager["S3Client"]:
        return self._connection.client(self.url(path))
