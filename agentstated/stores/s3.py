"""A store in an S3 bucket. boto3 is imported at the first request."""

import posixpath
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from agentstated.errors import StoreError, UsageError
from agentstated.settings import S3Settings
from agentstated.stores.store import Listed, Store

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

    from agentstated.stores.s3_client import Clients, Page

T = TypeVar("T")

PAGE = 1000
READ_TIMEOUT = 20.0
# Up to here a body fits in the socket's buffers, and sending it cannot stall.
BULK = 256 << 10
# Buckets here keep every deleted object as an old version, though nobody asked for that.
ALWAYS_VERSIONED = ".backblazeb2.com"
# A directory bucket's name ends so, as does that of an access point to one.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")


class S3Store(Store):
    def __init__(self, url: str, settings: S3Settings | None = None, timeout: float = READ_TIMEOUT) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        if self._bucket.endswith(_DIRECTORY_BUCKETS):
            raise UsageError(
                f"{self._bucket} is a directory bucket (S3 Express One Zone), which lists objects "
                "out of order: use a general purpose bucket"
            )
        self._prefix = prefix + "/" if prefix else ""
        self._settings = settings or S3Settings()
        self._timeout = timeout
        self._lock = threading.Lock()
        self._clients: Clients | None = None
        options = {
            "ServerSideEncryption": self._settings.server_side_encryption,
            "SSEKMSKeyId": self._settings.kms_key_id,
            "StorageClass": self._settings.storage_class,
        }
        self._put_options: dict[str, Any] = {name: value for name, value in options.items() if value}

    def put(self, key: str, data: bytes) -> None:
        def send(client: "S3Client") -> None:
            from agentstated.stores.s3_client import content_md5
            from agentstated.stores.s3_errors import NotS3Error

            asked = self.clock.host()
            answer = client.put_object(
                Bucket=self._bucket,
                Key=self._prefix + key,
                Body=data,
                ContentMD5=content_md5(data),
                **self._put_options,
            )
            # Any web server can say 200, and that must not pass for "stored".
            if "ETag" not in answer:
                raise NotS3Error
            self._read_clock(answer["ResponseMetadata"]["HTTPHeaders"].get("date"), asked)

        self._request("write to", send, bulk=len(data) > BULK)

    def _copy(self, source: str, key: str, data: bytes) -> bool:
        import hashlib

        # Under KMS an ETag is no digest, so nothing would show that the source has these bytes.
        if self._settings.kms_key_id or "kms" in (self._settings.server_side_encryption or ""):
            return False
        etag = hashlib.md5(data, usedforsecurity=False).hexdigest()

        def send(client: "S3Client") -> bool:
            answer = client.copy_object(
                Bucket=self._bucket,
                Key=self._prefix + key,
                CopySource={"Bucket": self._bucket, "Key": self._prefix + source},
                CopySourceIfMatch=f'"{etag}"',
                **self._put_options,
            )
            # Some stores ignore the condition. The `put` then replaces what they copied.
            return answer.get("CopyObjectResult", {}).get("ETag", "").strip('"') == etag

        try:
            return self._request("write to", send)
        except StoreError:
            return False

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        wanted: dict[str, Any] = {}
        if start < 0:
            wanted["Range"] = f"bytes={start}"
        elif length is not None:
            wanted["Range"] = f"bytes={start}-{start + max(length, 1) - 1}"
        elif start:
            wanted["Range"] = f"bytes={start}-"

        def fetch(client: "S3Client") -> bytes:
            try:
                answer = client.get_object(Bucket=self._bucket, Key=self._prefix + key, **wanted)
            except client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 416:
                    raise
                # Some stores refuse a tail that is longer than the object.
                if start >= 0:
                    return b""
                answer = client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            data = answer["Body"].read()
            return (data if "ContentRange" in answer else data[start:])[:length]

        return self._request("read", fetch, key=key)

    def objects(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[Listed]:
        skip = len(self._prefix)
        # The first page may hold `after` itself.
        page_size = min(limit + bool(after), PAGE) if limit else PAGE
        found = (
            Listed(key[skip:], size, modified)
            for page in self._pages(prefix, after, MaxKeys=page_size)
            for key, size, modified in sorted(page.objects)
            # Web consoles make empty objects that stand for folders.
            if not key.endswith("/") and key[skip:] > after
        )
        return islice(found, limit)

    def folders(self, prefix: str, *, after: str = "") -> Iterator[str]:
        seen = set()
        for page in self._pages(prefix, after, Delimiter="/", MaxKeys=PAGE):
            for folder in sorted(page.folders):
                if (name := folder.removeprefix(self._prefix)) > after and name not in seen:
                    seen.add(name)
                    yield name

    def delete(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        full = [self._prefix + key for key in keys]
        endpoint = self._request("delete from", lambda client: client.meta.endpoint_url)
        if (urlsplit(endpoint).hostname or "").endswith(ALWAYS_VERSIONED):
            # With no version to name, the store must still get the chance to deny the delete.
            objects = self._request("list", lambda client: self._versions(client, full)) or [{"Key": full[0]}]
        else:
            objects = [{"Key": key} for key in full]
        for start in range(0, len(objects), PAGE):
            self._delete_batch(objects[start : start + PAGE])

    def _versions(self, client: "S3Client", keys: list[str]) -> list[Any]:
        """Every version of these keys, in the order to delete them. A delete marker must go last."""
        versions, markers = [], []
        for _, siblings in groupby(sorted(keys), posixpath.dirname):
            wanted = list(siblings)
            prefix, names = posixpath.commonprefix(wanted), set(wanted)
            for page in client.get_paginator("list_object_versions").paginate(
                Bucket=self._bucket, Prefix=prefix
            ):
                versions += [item for item in page.get("Versions", ()) if item["Key"] in names]
                markers += [item for item in page.get("DeleteMarkers", ()) if item["Key"] in names]
        return [{"Key": item["Key"], "VersionId": item["VersionId"]} for item in (*versions, *markers)]

    def _delete_batch(self, objects: list[Any]) -> None:
        def send(client: "S3Client") -> None:
            try:
                answer = client.delete_objects(
                    Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True}
                )
            except client.exceptions.ClientError as error:
                # Not every store has batch deletes.
                if error.response.get("Error", {}).get("Code") != "NotImplemented":
                    raise
                for named in objects:
                    with suppress(client.exceptions.NoSuchKey):
                        client.delete_object(Bucket=self._bucket, **named)
                return
            for refusal in answer.get("Errors", ()):
                if (code := refusal.get("Code", "")) not in ("NoSuchKey", "NoSuchVersion"):
                    cause: Any = {"Code": code, "Message": refusal.get("Message", "")}
                    raise client.exceptions.ClientError({"Error": cause}, "DeleteObjects")

        self._request("delete from", send)

    def _pages(self, prefix: str, after: str, **query: Any) -> Iterator["Page"]:
        if after > prefix and not after.startswith(prefix):
            return
        if start := _starting_point(prefix, after):
            query["StartAfter"] = self._prefix + start

        def fetch(client: "S3Client") -> "Page":
            from agentstated.stores.s3_client import list_page

            asked = self.clock.host()
            page = list_page(client, Bucket=self._bucket, Prefix=self._prefix + prefix, **query)
            self._read_clock(page.date, asked)
            return page

        while True:
            page = self._request("list", fetch)
            yield page
            if not page.next_token:
                return
            query["ContinuationToken"] = page.next_token

    def _read_clock(self, date: str | None, asked: float) -> None:
        from email.utils import mktime_tz, parsedate_tz

        if date and (parsed := parsedate_tz(date)):
            self.clock.observe(mktime_tz(parsed), asked)

    def _request(
        self, action: str, send: Callable[["S3Client"], T], *, key: str | None = None, bulk: bool = False
    ) -> T:
        from agentstated.stores.s3_client import Clients
        from agentstated.stores.s3_errors import FAILURES, CredentialsError, explain

        may_renew = self._clients is not None
        while True:
            with self._lock:
                clients = self._clients = self._clients or Clients(self._settings, self._timeout)
            try:
                return send(clients.get(bulk=bulk))
            except FAILURES as failure:
                error = explain(failure, action, self.url, clients.endpoint, key)
            if isinstance(error, CredentialsError):
                # botocore reads static credentials once, and they may have been rotated since.
                with self._lock:
                    if self._clients is clients:
                        self._clients = None
                if may_renew:
                    may_renew = False
                    continue
            raise error


def _starting_point(prefix: str, after: str) -> str:
    """A key just before `after` from which every store lists correctly, or else nothing.

    SeaweedFS skips a folder that the point names, and loses keys when the point lies in a folder whose name
    the prefix splits. Stores also disagree about a point outside the prefix.
    """
    rest = after[len(prefix) :] if after.startswith(prefix) else ""
    if prefix and not prefix.endswith("/"):
        rest = rest.partition("/")[0]
    if not (rest := rest.rstrip("/")):
        return ""
    earlier = "." if rest[-1] == "0" else chr(ord(rest[-1]) - 1)
    return f"{prefix}{rest[:-1]}{earlier}~"
