"""Docker's archive calls: they run nothing in a container and work on a stopped one, but see no tmpfs."""

import base64
import errno
import io
import json
import math
import os
import re
import stat
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from posixpath import normpath
from typing import IO, Any

from docker.errors import create_api_error_from_http_exception
from docker.utils import version_lt
from requests import HTTPError

from agentstated.errors import RemovedError
from agentstated.fs.base import Stat
from agentstated.fs.symlinks import join, split
from agentstated.paths import within
from agentstated.runtimes.container import short_id
from agentstated.runtimes.docker.client import BROKEN, TIMEOUT, Api, RejectedError
from agentstated.runtimes.docker.inspect import nanoseconds

STAT_HEADER = "X-Docker-Container-Path-Stat"
LISTING_TIMEOUT = 20.0
# From a sign that a container may be ending until Docker can be trusted to know.
SETTLES_IN = 0.5
# The bits of Go's os.FileMode.
GO_TYPES = {31: stat.S_IFDIR, 27: stat.S_IFLNK, 26: stat.S_IFCHR, 25: stat.S_IFIFO, 24: stat.S_IFSOCK}
GO_BITS = {23: stat.S_ISUID, 22: stat.S_ISGID, 20: stat.S_ISVTX}
TAR_TYPES = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
}
# Podman reads a path as a glob, so these characters need quoting.
GLOB = re.compile(r"[?[\\]")
# It calls a path missing if that has a star, quoted or not, or a byte that is not UTF-8.
UNNAMEABLE = re.compile("[*\udc80-\udcff]")
# Docker 20.10 gives an empty archive for a name that is not UTF-8. The oldest known to work is 26.
NOT_UTF8, ANY_NAME_FROM = re.compile("[\udc80-\udcff]"), "1.45"


def stat_of(member: tarfile.TarInfo) -> Stat:
    mode = TAR_TYPES.get(member.type, stat.S_IFREG) | stat.S_IMODE(member.mode)
    size = len(os.fsencode(member.linkname)) if member.issym() else member.size
    return Stat(mode, size, int(member.mtime) * 10**9, 0, 0, member.uid, member.gid)


def path_in(top: str, name: str) -> str:
    """Where a download's member lies. Its name begins with the top's, which Podman omits for a mount."""
    return normpath(join(top, name.lstrip("/") if top == "/" else name.partition("/")[2]))


class _Timed:
    """Skipping a member means downloading it, and a sparse file has no end worth waiting for."""

    def __init__(self, source: IO[bytes], seconds: float) -> None:
        self._source, self._deadline = source, time.monotonic() + seconds

    def read(self, size: int) -> bytes:
        if time.monotonic() > self._deadline:
            raise OSError(errno.EFBIG, "too large to list through Docker's archive calls")
        return self._source.read(size)


class ArchiveApi:
    def __init__(self, api: Api, container: str, mount_points: Sequence[str] = ()) -> None:
        self._api, self._container, self._mount_points = api, container, mount_points
        self._download = ExitStack()
        self._settled_at = 0.0
        self._cursor: tuple[str, IO[bytes]] | None = None

    def head(self, path: str) -> Stat | None:
        """Without an owner, and with whole seconds, to agree with a tar."""
        if (top := self.nameable(path)) != path:
            with suppress(FileNotFoundError), self.get(top) as tar:
                return next((stat_of(member) for member in tar if path_in(top, member.name) == path), None)
            return None
        try:
            found = self._describe(path)
        except FileNotFoundError:
            return None
        except OSError:
            if not self._loops(path):
                raise
            return Stat(stat.S_IFLNK | 0o777, 0, 0, 0, 0, 0, 0)
        bits = found["mode"]
        kind = next((kind for bit, kind in GO_TYPES.items() if bits >> bit & 1), stat.S_IFREG)
        mode = kind | bits & 0o777 | sum(flag for bit, flag in GO_BITS.items() if bits >> bit & 1)
        size = 0 if kind == stat.S_IFDIR else found["size"]
        return Stat(mode, size, nanoseconds(found["mtime"]) // 10**9 * 10**9, 0, 0, 0, 0)

    def modified_ns(self, path: str) -> int:
        return nanoseconds(self._describe(path)["mtime"])

    def link_end(self, path: str) -> str:
        """Where a symlink leads in the end, which need not be its text."""
        return str(self._describe(path)["linkTarget"])

    def _describe(self, path: str) -> Any:
        with self._request("HEAD", path) as response:
            # Podman uses the alphabet for URLs, and Docker the standard one. This reads both.
            return json.loads(base64.urlsafe_b64decode(response.headers[STAT_HEADER]))

    @contextmanager
    def get(self, path: str, seconds: float = LISTING_TIMEOUT) -> Iterator[tarfile.TarFile]:
        """The engine holds the container's lock until this is left."""
        if self.nameable(path) != path:
            raise OSError(errno.EILSEQ, f"{self._api.name} cannot copy it by this name", path)
        with self._request("GET", path) as response:
            source: Any = _Timed(response.raw, seconds)
            try:
                with tarfile.open(fileobj=source, mode="r|", bufsize=1 << 16) as tar:
                    yield tar
            except tarfile.TarError:
                raise OSError(errno.EIO, "it changed while Docker was copying it", path) from None

    def read(self, path: str, offset: int, size: int) -> bytes:
        """A download starts at the top of the file, so it is kept open for the next read, until `rest`."""
        try:
            if not self._cursor or self._cursor[0] != path or self._cursor[1].tell() > offset:
                self.rest()
                with ExitStack() as download:
                    tar = download.enter_context(self.get(path, math.inf))
                    member = tar.next()
                    if not (member and member.isreg() and (source := tar.extractfile(member))):
                        raise FileNotFoundError(errno.ENOENT, "not a regular file", path)
                    self._cursor, self._download = (path, source), download.pop_all()
            source = self._cursor[1]
            while source.read(min(offset - source.tell(), 1 << 20)):
                pass
            return source.read(size)
        except (tarfile.TarError, *BROKEN):
            self.rest()
            raise OSError(errno.EIO, "Docker's copy of it broke off", path) from None

    def rest(self) -> None:
        """End the download in progress, which holds the container's lock."""
        self._cursor = None
        self._download.close()

    def stand_back(self) -> None:
        """From any thread: it may be ending, and a call that queues behind its exit may meet its removal."""
        self._settled_at = time.monotonic() + SETTLES_IN

    def changes(self) -> dict[str, int]:
        self._settle()
        return self._api.changes(self._container)

    def _settle(self) -> None:
        self.rest()
        time.sleep(max(self._settled_at - time.monotonic(), 0))

    def _before_mounting(self) -> None:
        self._api.before_mounting(self._container)

    def _loops(self, path: str) -> bool:
        """Docker fails on a symlink that leads in a circle, and only a GET says why."""
        try:
            with self._request("GET", path):
                return False
        except OSError as error:
            return "too many links" in str(error.strerror)

    def put(self, folder: str, archive: IO[bytes]) -> None:
        with self._request("PUT", folder, archive):
            pass

    def remove(self, path: str, *, is_folder: bool) -> None:
        """A file, a link or an empty folder.

        Docker has no call for this. But it clears a path before it unpacks there, and a hard link to
        itself then cannot be made.
        """
        if is_folder:
            with self.get(top := self.nameable(path)) as tar:
                if any(path_in(top, member.name).startswith(f"{path}/") for member in tar):
                    raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        parent = self.nameable(split(path)[0])
        # Podman looks an upload's folder up as a glob, but then uses it as it is spelt.
        while self._quoted(parent) != parent:
            parent = split(parent)[0]
        name = path.removeprefix(parent).lstrip("/")
        link = tarfile.TarInfo(name)
        link.type, link.linkname = tarfile.LNKTYPE, name
        # Podman clears a folder only for a file, and would link to a symlink's target. So a file goes first.
        members = (tarfile.TarInfo(name), link) if is_folder or self._api.is_podman else (link,)
        headers = b"".join(member.tobuf(tarfile.GNU_FORMAT) for member in members)
        archive = io.BytesIO(headers + bytes(2 * tarfile.BLOCKSIZE))
        with suppress(OSError), self._request("PUT", parent, archive, over_folder=is_folder):
            pass
        if self.head(path):
            raise OSError(errno.ENOTSUP, "it cannot be deleted without a shell in the container", path)

    def nameable(self, path: str) -> str:
        """The path itself, or else its nearest ancestor that the engine can be asked for."""
        found = (UNNAMEABLE if self._api.is_podman else NOT_UTF8).search(path)
        if found and (self._api.is_podman or version_lt(self._api.client.api_version, ANY_NAME_FROM)):
            return path[: found.start()].rpartition("/")[0] or "/"
        return path

    def _quoted(self, path: str) -> str:
        """Podman finds the mount by the path's text, and takes the rest for a glob."""
        if not self._api.is_podman:
            return path
        mount = max((point for point in self._mount_points if within(path, point)), key=len, default="")
        return mount + GLOB.sub(r"\\\g<0>", path[len(mount) :])

    @contextmanager
    def _request(
        self, method: str, path: str, body: IO[bytes] | None = None, *, over_folder: bool = False
    ) -> Iterator[Any]:
        self._settle()
        self._before_mounting()
        url = self._api.url(f"/containers/{self._container}/archive")
        query = {"path": os.fsencode(self._quoted(path)), "noOverwriteDirNonDir": json.dumps(not over_folder)}
        # Otherwise Podman gives every file to the container's user.
        query["copyUIDGID"] = "false"
        headers = {"Accept-Encoding": "identity"}
        try:
            with (
                self._api.calling("copy files") as client,
                client.request(
                    method, url, params=query, data=body, headers=headers, stream=True, timeout=TIMEOUT
                ) as response,
            ):
                try:
                    # Podman describes a dangling symlink, but with the status of a missing file.
                    if not (method == "HEAD" and STAT_HEADER in response.headers):
                        response.raise_for_status()
                except HTTPError as error:
                    create_api_error_from_http_exception(error)
                yield response
        except RejectedError as error:
            # A missing path and a missing container get the same status.
            if not self._api.is_whole(self._container):
                raise RemovedError(f"container {short_id(self._container)} has been removed") from None
            code = errno.ENOENT if response.status_code == 404 else errno.EIO
            raise OSError(code, error.explanation, path) from None
