"""Where known secrets lie in a container's files.

The process that held a secret may be gone when a later capture has to mask it. A ledger must not hold the
secret itself, so it holds a sample: a place from which to read the secret again.
"""

from agentstated.archive.layout import Layout
from agentstated.errors import DamagedError
from agentstated.fs.base import File, Filesystem
from agentstated.redact.known_secrets import KnownSecrets, check

# A stored path, an offset, a length and a short check.
Sample = tuple[str, int, int, str]


class Samples:
    def __init__(self, by_name: dict[str, list[Sample]]) -> None:
        self.by_name = by_name
        self._new: set[str] = set()

    def note(
        self,
        file: File,
        secrets: KnownSecrets,
        stored: str,
        lasting: bool,
        names: frozenset[str],
        start: int,
        size: int,
    ) -> None:
        """Sample the secrets masked in a range. A `lasting` file is sampled even when another has been."""
        for name, secret in secrets.named(names):
            samples, mark = self.by_name.setdefault(name, []), check(secret)
            if not any(s[3] == mark and (s[0] == stored or not lasting) for s in samples):
                offset = file.read(start, size + len(secret)).find(secret)
                if offset >= 0:
                    samples.append((stored, start + offset, len(secret), mark))
                    self._new.add(name)

    def take_new(self) -> dict[str, list[Sample]]:
        new, self._new = self._new, set()
        return {name: self.by_name[name] for name in new}

    def recall(self, fs: Filesystem, layout: Layout, secrets: KnownSecrets) -> None:
        for name, samples in self.by_name.items():
            for stored, offset, length, mark in samples:
                try:
                    with fs.open(layout.absolute(stored)) as file:
                        secret = file.read(offset, length)
                except (OSError, DamagedError):
                    # A file that cannot be read here cannot be stored unmasked either.
                    continue
                if check(secret) == mark:
                    secrets.learn({secret: name})
