"""Blocks: one zstd frame each, inside one age file when there are recipients."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import pyrage
import zstandard

from agentstated.archive.records import digest
from agentstated.errors import DamagedError, DecryptionError, UsageError
from agentstated.settings import EncryptionSettings

_AGE = b"age-encryption.org/v1\n"
_LEVEL = 1
# A few hostile bytes must not be able to claim the whole of a large limit.
_ANY_BLOCK = 64 << 20
_MAX_RATIO = 1000


class Codec:
    """Safe to share among threads."""

    def __init__(self, recipients: Sequence[Any] = (), identities: Sequence[Any] = ()) -> None:
        self._recipients = list(recipients)
        self._identities = list(identities)
        self._local = threading.local()
        # Recorded with each checkpoint, since an age file does not say whom it is for.
        self.fingerprints = tuple(digest(recipient.encode())[:16] for recipient in self.recipients)
        ours = {str(identity.to_public()) for identity in identities}
        # False on a host that holds only public keys.
        self.reads_own_blocks = not recipients or any(str(recipient) in ours for recipient in recipients)

    @classmethod
    def from_settings(cls, settings: EncryptionSettings) -> Self:
        file = settings.identity_file
        identities = read_identities(file, "encryption.identity_file") if file else []
        # Whoever holds a key expects encryption, so a missing list of recipients never means plaintext.
        recipients = list(map(parse_recipient, settings.recipients)) or [i.to_public() for i in identities]
        return cls(recipients, identities)

    @property
    def recipients(self) -> list[str]:
        return sorted(str(recipient) for recipient in self._recipients)

    def encode(self, data: bytes) -> bytes:
        if not hasattr(self._local, "compressor"):
            self._local.compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
        return self._encrypted(self._local.compressor.compress(data))

    def encode_stream(self, chunks: Iterable[bytes], size: int) -> bytes:
        stream = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True).compressobj(size=size)
        return self._encrypted(b"".join([*map(stream.compress, chunks), stream.flush()]))

    def _encrypted(self, block: bytes) -> bytes:
        return pyrage.encrypt(block, self._recipients) if self._recipients else block

    def open(self, block: bytes, limit: int) -> bytes:
        """The block's content, which may be no longer than `limit`."""
        if is_encrypted(block):
            block = self._decrypt(block)
        limit = min(limit, _ANY_BLOCK + _MAX_RATIO * len(block))
        if not hasattr(self._local, "decompressor"):
            self._local.decompressor = zstandard.ZstdDecompressor()
        try:
            if not 0 <= zstandard.frame_content_size(block) <= limit:
                raise DamagedError("a block does not state a plausible size")
            data: bytes = self._local.decompressor.decompress(block, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise DamagedError(f"a block does not decompress ({error})") from None
        return data

    def _decrypt(self, block: bytes) -> bytes:
        if not self._identities:
            raise DecryptionError("the session is encrypted: set encryption.identity_file to its private key")
        try:
            data: bytes = pyrage.decrypt(block, self._identities)
        except (pyrage.DecryptError, OSError) as error:
            if "No matching keys" in str(error):
                raise DecryptionError(
                    "the session is encrypted to another key than those in encryption.identity_file"
                ) from None
            raise DamagedError(f"a block does not decrypt ({error})") from None
        return data


def is_encrypted(block: bytes) -> bool:
    return block.startswith(_AGE)


def parse_recipient(text: str) -> Any:
    try:
        return pyrage.x25519.Recipient.from_str(text.strip())
    except pyrage.RecipientError:
        # The value is not echoed: a private key is the likeliest mistake.
        raise UsageError("encryption.recipients holds a value that is no age public key (age1...)") from None


def read_identities(path: str, setting: str) -> list[Any]:
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
        identities = [pyrage.x25519.Identity.from_str(line) for line in lines if line and line[0] != "#"]
    except OSError as error:
        raise DecryptionError(f"cannot read {setting} {path}: {error.strerror}") from None
    except (pyrage.IdentityError, UnicodeDecodeError):
        identities = []
    if not identities:
        raise DecryptionError(f"{setting} {path} is not a file of age private keys")
    return identities
