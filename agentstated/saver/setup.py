"""One part of an agent's set-up as it is sealed: a tar archive in a zstd frame."""

import io
import tarfile
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import zstandard

from agentstated.archive.content import StoredFile
from agentstated.errors import DamagedError
from agentstated.paths import within
from agentstated.redact.keyring import Keyring
from agentstated.settings import MIB

LARGEST = 64 * MIB
MOST_MEMBERS = 20_000
# The name of the part itself. All other members lie below it.
TOP = "."

_LARGEST_ARCHIVE = 2 * LARGEST
_TYPES = {"file": tarfile.REGTYPE, "dir": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


class Member(NamedTuple):
    name: str
    type: Literal["file", "dir", "link"]
    mode: int
    # A file's bytes, or a link's target.
    data: bytes = b""


def pattern_of(part: str) -> str:
    """Empty unless the part is all the files of a folder that match one. Its `TOP` is then that folder."""
    name = part.rpartition("/")[2]
    return name if "*" in name else ""


def is_in_part(path: str, part: str) -> bool:
    if not (pattern := pattern_of(part)):
        return within(path, part)
    folder, _, name = path.rpartition("/")
    return folder == part.rpartition("/")[0] and fnmatchcase(name, pattern)


def pack(members: Iterable[Member]) -> bytes:
    """Equal members give equal bytes."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as tar:
        for member in members:
            info = tarfile.TarInfo(member.name)
            info.type, info.mode = _TYPES[member.type], member.mode
            if member.type == "link":
                info.linkname = member.data.decode(errors="surrogateescape")
            else:
                info.size = len(member.data)
            tar.addfile(info, io.BytesIO(member.data))
    return packed.getvalue()


def seal(archive: bytes, keyring: Keyring) -> bytes:
    return keyring.seal(zstandard.compress(archive, 1))


def unseal(file: StoredFile, keyring: Keyring) -> list[Member] | None:
    """None without the key. Each member comes after its folder, and none lies outside or under a link."""
    if file.entry.size > _LARGEST_ARCHIVE:
        raise DamagedError("it is larger than any that is stored")
    if (compressed := keyring.open(b"".join(file.chunks()))) is None:
        return None
    members: dict[str, Member] = {}
    try:
        if not 0 <= zstandard.frame_content_size(compressed) <= _LARGEST_ARCHIVE:
            raise DamagedError("it does not state a plausible size")
        archive = zstandard.decompress(compressed)
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:", encoding="utf-8") as tar:
            for info in tar:
                folder, _, name = info.name.rpartition("/")
                is_inside = (
                    folder in members and members[folder].type == "dir" and name not in ("", ".", "..")
                )
                if info.name in members or "\0" in info.name or not (is_inside or info.name == TOP):
                    raise DamagedError("a file in it lies outside it")
                members[info.name] = _member(info, archive)
    except (zstandard.ZstdError, tarfile.TarError) as error:
        raise DamagedError(f"it does not unpack ({error})") from None
    if not members:
        raise DamagedError("it is empty")
    return list(members.values())


def _member(info: tarfile.TarInfo, archive: bytes) -> Member:
    if info.issym():
        return Member(info.name, "link", 0o777, info.linkname.encode(errors="surrogateescape"))
    if info.isdir():
        return Member(info.name, "dir", info.mode & 0o777)
    return Member(
        info.name, "file", info.mode & 0o777, archive[info.offset_data : info.offset_data + info.size]
    )
