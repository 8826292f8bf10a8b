"""The keys that seal masked bytes, and open them again."""

import os
import threading
from pathlib import Path
from typing import Any, Self

import pyrage
from blake3 import blake3

from agentstated.archive.codec import parse_recipient, read_identities
from agentstated.archive.records import digest
from agentstated.settings import EncryptionSettings, SecretsSettings, Settings


def write_key(path: Path) -> str:
    """Make a private key, and return the public one. Raises `FileExistsError` rather than replace a key."""
    identity = pyrage.x25519.Identity.generate()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    # Another process may be making or reading the same file, so it appears whole or not at all.
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(f"# public key: {identity.to_public()}\n{identity}\n")
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    return str(identity.to_public())


class Keyring:
    """Safe to share between threads. Only sealing makes the key file: reading never does."""

    def __init__(self, secrets: SecretsSettings, encryption: EncryptionSettings) -> None:
        self._secrets, self._lock = secrets, threading.Lock()
        file = encryption.identity_file
        self._store_keys = read_identities(file, "encryption.identity_file") if file else []
        self._store_recipients = [parse_recipient(text) for text in encryption.recipients]
        self._store_recipients = self._store_recipients or [key.to_public() for key in self._store_keys]
        self._file_keys: list[Any] = []
        self._temporary_key = os.urandom(32)
        # Why the key file could not be made, once that has been tried.
        self.problem = ""
        self._read_key_file()

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.secrets, settings.encryption)

    @property
    def id(self) -> str:
        """Names the public keys that this host seals to. Empty if it seals nothing."""
        recipients = sorted(map(str, self._recipients()))
        return digest(" ".join(recipients).encode())[:8] if recipients else ""

    def seal(self, data: bytes) -> bytes:
        """Empty if this host seals nothing. Not compressed, as the size would then tell of the content."""
        recipients = self._recipients()
        return pyrage.encrypt(data, recipients) if recipients else b""

    def open(self, box: bytes) -> bytes | None:
        """None if it is sealed to a key that this host lacks."""
        keys = [*self._store_keys, *self._read_key_file()] if box else []
        try:
            return pyrage.decrypt(box, keys) if keys else None
        except (pyrage.DecryptError, OSError):
            return None

    def check(self, workspace: str, data: bytes) -> str:
        """A keyed digest. It differs by workspace, so that one cannot test guesses at another's secrets."""
        keys = self._store_keys or self._make_key_file()
        private = str(keys[0]).encode() if keys else self._temporary_key
        key = blake3(private + workspace.encode(), derive_key_context="agentstated seal check 1").digest()
        return blake3(data, key=key).hexdigest(12)

    def _recipients(self) -> list[Any]:
        if not self._secrets.seal:
            return []
        return self._store_recipients or [key.to_public() for key in self._make_key_file()[:1]]

    def _read_key_file(self) -> list[Any]:
        path = self._secrets.key_file
        if not self._file_keys and path and os.path.exists(path):
            self._file_keys = read_identities(path, "secrets.key_file")
        return self._file_keys

    def _make_key_file(self) -> list[Any]:
        path = self._secrets.key_file
        with self._lock:
            if path and not self._read_key_file():
                try:
                    write_key(Path(path))
                except OSError as error:
                    if not os.path.exists(path):
                        self._report(f"cannot make secrets.key_file {path}: {error.strerror}")
            return self._read_key_file()

    def _report(self, problem: str) -> None:
        """Capture goes on: to lose the masked bytes is better than to lose the session."""
        if not self.problem and self._secrets.seal and not self._store_recipients:
            import structlog

            structlog.get_logger().warning(f"{problem}; until it can be made, masks cannot be undone")
        self.problem = problem
