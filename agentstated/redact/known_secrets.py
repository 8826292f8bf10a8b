"""The credentials that one container is known to hold. They stay in memory, and are never forgotten."""

from collections.abc import Collection, Iterable, Mapping

from agentstated.redact.detection import GIT_ID, LOGIN
from agentstated.redact.env import live_secrets
from agentstated.redact.git_ids import GitIds
from agentstated.redact.known_values import KnownValues
from agentstated.redact.masker import Masker
from agentstated.redact.randomness import is_guessable

_LONGEST_NAME = 64
# A longer value is learned in parts, as a file is read with a margin of the longest one's length.
_LONGEST = 16 << 10
#: A container could make up secrets without end. Past either limit, nothing more of it is stored.
MOST_SECRETS, MOST_BYTES = 250_000, 32 << 20
_MOST_REMEMBERED = 200_000
# Up to this many values share one index, so that a usual container costs one pass over its bytes.
_ONE_INDEX = 128


class KnownSecrets:
    def __init__(self, always: Collection[str] = ()) -> None:
        """The variables in `always` are secret whatever they look like."""
        self.always = set(always)
        # Grows with each new secret.
        self.generation = 0
        # A secret had to be refused, so masking can no longer be trusted.
        self.overflowed = False
        # The values that a digest would give away, and the ids of the git objects that rest on them.
        self.guessable: set[bytes] = set()
        self.git_ids: set[bytes] = set()
        self._id_index: GitIds | None = None
        self._guessable_index: KnownValues | None = None
        self._size = 0
        self._names: dict[bytes, str] = {}
        self._unindexed: dict[bytes, str] = {}
        self._indexes: list[KnownValues] = []
        self._masker: Masker | None = None
        self._judged: set[tuple[str, str]] = set()
        self._expected: set[tuple[str, int]] = set()

    @property
    def masker(self) -> Masker:
        """Each index is over twice the size of the next, so a value is indexed only a few times."""
        if self._unindexed:
            names, self._unindexed = self._unindexed, {}
            while self._indexes and len(self._indexes[-1].names) <= max(2 * len(names), _ONE_INDEX):
                names = {**self._indexes.pop().names, **names}
            self._indexes.append(KnownValues(names))
        if self._id_index is None and (self.guessable or self.git_ids):
            self._id_index = GitIds(self.git_ids)
        self._masker = self._masker or Masker(tuple(self._indexes), self._id_index)
        return self._masker

    def guessable_in(self, data: bytes) -> set[bytes]:
        """The guessable secrets that `data` holds, in the forms that they have there."""
        if self._guessable_index is None:
            self._guessable_index = KnownValues(dict.fromkeys(self.guessable, "secret"))
        return {data[start:end] for start, end, _ in self._guessable_index.find(data, torn=False)}

    def learn_git_ids(self, ids: Iterable[str]) -> None:
        self.learn(dict.fromkeys(map(str.encode, ids), GIT_ID))

    def learn_environment(self, env: Mapping[str, str], *, again: bool = False) -> None:
        if news := env.items() - (set() if again else self._judged):
            if len(self._judged) > _MOST_REMEMBERED:
                self._judged.clear()
            self._judged |= news
            self.learn(live_secrets(dict(news), self.always))
            self._learn_expected(news)

    def learn_tokens(self, tokens: Mapping[str, str]) -> None:
        """Values that are secret whatever they look like, by name."""
        self.learn(live_secrets(tokens, tokens))

    def learn_login(self, tokens: Mapping[str, str]) -> None:
        """The agent's own login tokens, by name. No copy of them is stored, not even a sealed one."""
        self.learn({value: LOGIN + name for value, name in live_secrets(tokens, tokens).items()})

    def expect(self, variables: Iterable[tuple[str, int]]) -> None:
        """A variable with one of these names and lengths is secret: a restore may have filled a mask."""
        if news := set(variables) - self._expected:
            self._expected |= news
            self._learn_expected(self._judged)

    def learn(self, secrets: Mapping[bytes, str]) -> None:
        for value, name in secrets.items():
            if name == GIT_ID:
                self._learn_git_id(value)
                continue
            if len(name) > _LONGEST_NAME or value in name.encode(errors="replace") or not name.isprintable():
                name = LOGIN if name.startswith(LOGIN) else "secret"
            for start in range(0, len(value), _LONGEST):
                part = value[min(start, max(0, len(value) - _LONGEST)) :][:_LONGEST]
                known = self._names.get(part)
                if known is None and (len(self._names) >= MOST_SECRETS or self._size >= MOST_BYTES):
                    self.overflowed = True
                elif known is None or (name.startswith(LOGIN) and not known.startswith(LOGIN)):
                    self._names[part] = self._unindexed[part] = name
                    self.generation, self._size = self.generation + 1, self._size + len(part)
                    self._masker = None
                    if is_guessable(part):
                        self.guessable.add(part)
                        self._guessable_index = None

    def _learn_git_id(self, id: bytes) -> None:
        if id not in self.git_ids and len(self.git_ids) < MOST_SECRETS:
            self.git_ids.add(id)
            self.generation, self._id_index, self._masker = self.generation + 1, None, None

    def _learn_expected(self, variables: Iterable[tuple[str, str]]) -> None:
        for name, text in variables if self._expected else ():
            value = text.strip().encode(errors="surrogateescape")
            if (name, len(value)) in self._expected:
                self.learn({value: name})
