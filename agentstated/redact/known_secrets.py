"""The credentials that one container is known to hold. They stay in memory, and are never forgotten."""

from collections.abc import Collection, Iterator, Mapping

from agentstated.archive.records import digest
from agentstated.redact.env import live_secrets
from agentstated.redact.masker import Masker

# A container could make up secrets without end, to slow everything down.
_MOST = 2_000
_LONGEST = 64 << 10


def check(secret: bytes) -> str:
    """Enough to recognise a secret where it lay, and too little to tell it."""
    return digest(secret)[:6]


class KnownSecrets:
    def __init__(self, always: Collection[str]) -> None:
        self.always = set(always)
        self._secrets: dict[bytes, str] = {}
        self._by_name: dict[str, list[bytes]] = {}
        self._judged: set[tuple[str, str]] = set()
        self.masker = Masker({})

    def learn_environment(self, env: Mapping[str, str], *, again: bool = False) -> None:
        if news := env.items() - (set() if again else self._judged):
            if len(self._judged) > 10 * _MOST:
                self._judged.clear()
            self._judged |= news
            self.learn(live_secrets(dict(news), self.always))

    def learn_tokens(self, tokens: Mapping[str, str]) -> None:
        self.learn(live_secrets(tokens, tokens))

    def learn(self, secrets: Mapping[bytes, str]) -> None:
        news = [(s, name) for s, name in secrets.items() if s not in self._secrets and len(s) <= _LONGEST]
        if news := news[: _MOST - len(self._secrets)]:
            self._secrets.update(news)
            for secret, name in news:
                self._by_name.setdefault(name, []).append(secret)
            self.masker = Masker(self._secrets)

    def named(self, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
        return ((name, secret) for name in names for secret in self._by_name.get(name, ()))
