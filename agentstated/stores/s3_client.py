"""boto3's S3 client, set up through its configuration and its events to suit every S3-compatible store."""

import base64
import hashlib
import threading
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import unquote_plus, urlsplit
from xml.etree import ElementTree

import boto3
from botocore.config import Config

from agentstated import heap
from agentstated.settings import S3Settings
from agentstated.stores.s3_errors import NotS3Error

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CONNECT_TIMEOUT = 3.0
CONNECTIONS = 64


class Page(NamedTuple):
    objects: list[tuple[str, int, float]]
    folders: list[str]
    next_token: str | None
    date: str | None


class Clients:
    """The clients that share one reading of the credentials."""

    def __init__(self, settings: S3Settings, timeout: float) -> None:
        self.endpoint = "its endpoint"
        self._settings = settings
        self._timeout = timeout
        self._lock = threading.Lock()
        self._session: boto3.Session | None = None
        self._built: dict[bool, S3Client] = {}

    def get(self, *, bulk: bool) -> "S3Client":
        """urllib3 sends a body under the connect timeout, so bulk on a slow link needs a longer one."""
        with self._lock:
            if bulk not in self._built:
                self._built[bulk] = self._build(self._timeout if bulk else CONNECT_TIMEOUT)
            return self._built[bulk]

    def _build(self, connect_timeout: float) -> "S3Client":
        self._session = self._session or boto3.Session(profile_name=self._settings.profile)
        # Content-MD5 is a signed header and covers the body, so the signature need not hash it again.
        s3: Any = {"payload_signing_enabled": False}
        if self._settings.addressing_style != "auto":
            s3["addressing_style"] = self._settings.addressing_style
        client = self._session.client(
            "s3",
            region_name=self._settings.region,
            endpoint_url=self._settings.endpoint_url,
            config=Config(
                connect_timeout=connect_timeout,
                read_timeout=self._timeout,
                retries={"total_max_attempts": 1, "mode": "standard"},
                max_pool_connections=CONNECTIONS,
                tcp_keepalive=True,
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                user_agent="agentstated",
                s3=s3,
            ),
        )
        events = client.meta.events
        events.register("before-sign.s3.PutObject", _send_body_at_once)
        events.register("before-sign.s3.DeleteObjects", _use_content_md5)
        events.register("before-parse.s3.GetObject", _skip_date)
        events.register("before-parse.s3.ListObjectsV2", _parse_listing)
        self.endpoint = urlsplit(client.meta.endpoint_url).netloc.rpartition("@")[2]
        # Reading the description of S3 leaves 4 MiB free, which a daemon would keep.
        heap.trim()
        return client


def content_md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def list_page(client: "S3Client", **query: Any) -> Page:
    answer: Any = client.list_objects_v2(**query)
    return cast(Page, answer["Page"])


def _send_body_at_once(request: Any, **_: Any) -> None:
    """Waiting for "100 Continue" doubles the time of a small PUT."""
    del request.headers["Expect"]


def _use_content_md5(request: Any, **_: Any) -> None:
    """boto3 gives a batch delete a CRC. Many stores demand MD5, and some refuse a request that has both."""
    for name in list(request.headers):
        if "checksum" in name.lower() or name.lower() == "content-md5":
            del request.headers[name]
    request.headers["Content-MD5"] = content_md5(request.body)


def _skip_date(response_dict: dict[str, Any], **_: Any) -> None:
    """Nothing reads this header, and parsing it takes a fifth of a small GET's CPU time."""
    response_dict["headers"].pop("Last-Modified", None)


def _parse_listing(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Take the three fields that matter. boto3's own parser needs five times the CPU time for a full page."""
    if response_dict["status_code"] != 200:
        return
    try:
        root = ElementTree.fromstring(response_dict["body"])
    except ElementTree.ParseError:
        raise NotS3Error from None
    space, brace, name = root.tag.rpartition("}")
    space += brace
    if name == "Error":
        return
    if name != "ListBucketResult":
        raise NotS3Error
    decode = unquote_plus if root.findtext(space + "EncodingType") == "url" else str
    key, size, modified = space + "Key", space + "Size", space + "LastModified"
    truncated = root.findtext(space + "IsTruncated") == "true"
    token = root.findtext(space + "NextContinuationToken")
    if truncated and not token:
        raise NotS3Error
    customized_response_dict["Page"] = Page(
        objects=[
            (
                decode(item.findtext(key, "")),
                int(item.findtext(size, "")),
                datetime.fromisoformat(item.findtext(modified, "")).timestamp(),
            )
            for item in root.findall(space + "Contents")
        ],
        folders=[
            decode(item.findtext(space + "Prefix", "")) for item in root.findall(space + "CommonPrefixes")
        ],
        next_token=token if truncated else None,
        date=response_dict["headers"].get("Date"),
    )
    response_dict["body"] = b"<ListBucketResult/>"
