"""Learns the ids of the unpushed git objects that hold a guessable secret, or name an object that does."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from agentstated import regex
from agentstated.fs.base import Filesystem
from agentstated.git.checkout import Checkout
from agentstated.git.history import History
from agentstated.git.objects import MAX_OBJECT
from agentstated.git.parsing import UnreadableError, object_id
from agentstated.logs import log
from agentstated.redact.known_secrets import KnownSecrets

# In bytes read or inflated for one repository at a time. The capture of its container waits meanwhile.
_MAX_WORK = 128 << 20
_MAX_PLACES = 100
_OBJECT_FILE = regex.lazy(r"(.+)/objects/(?:([0-9a-f]{2})/([0-9a-f]{38}|[0-9a-f]{62})|pack/[^/]+)")
_OBJECT_FOLDER = regex.lazy(r".*/objects/[0-9a-f]{2}")
# Each is named by a digest of the ids in it, or of their objects.
_NAMED_BY_DIGEST = regex.lazy(r".*/(?:pack-|sharedindex\.|graph-)([0-9a-f]{40,64})(?:\.idx|\.graph)?")
_NAMED_ID = regex.lazy(rb"(?m)^(?:tree|parent|object) ([0-9a-f]{40,64})$")
# In a git folder: one of these changes when something is staged, committed or tagged.
_SIGNS = ("", "index", "logs/HEAD", "refs/tags", "reftable")
_UNREAD = object()
_PACK_IDS = 8 + 4 * 256


def is_object_folder(path: str) -> bool:
    """Such a folder is named by the first byte of its objects' ids."""
    return bool(_OBJECT_FOLDER.fullmatch(path))


class SecretObjects:
    """One container's. Each object is read once, and again after each new guessable secret."""

    def __init__(self, fs: Filesystem, secrets: KnownSecrets) -> None:
        self._fs, self._secrets = fs, secrets
        self._guessable = 0
        self._judged: set[str] = set()
        self._commits: dict[str, set[str]] = defaultdict(set)
        self._signs: dict[str, object] = {}

    def watch(self, git_folders: Iterable[str]) -> None:
        """At a container's end, the conversation is read before the working files are even looked at."""
        for folder in git_folders:
            self._signs.setdefault(folder, _UNREAD)

    def catch_up(self) -> None:
        """Call it between opening a file and reading it: git may have written ids there since the scan."""
        if changed := [folder for folder, signs in self._signs.items() if signs != self._signs_of(folder)]:
            self.learn((), changed)

    def _signs_of(self, folder: str) -> object:
        try:
            return [self._fs.stat(f"{folder}/{name}".rstrip("/")) for name in _SIGNS]
        except OSError:
            return None

    def learn(self, paths: Collection[str], git_folders: Iterable[str]) -> None:
        """Call it before any of the changed `paths` is stored. `git_folders` are those with a change."""
        secrets = self._secrets
        if self._guessable != len(secrets.guessable):
            self._guessable = len(secrets.guessable)
            self._judged.clear()
            self._commits.clear()
            self._signs = dict.fromkeys(self._signs, _UNREAD)
        files: dict[str, list[re.Match[str]]] = {folder: [] for folder in git_folders}
        for match in filter(None, map(_OBJECT_FILE.fullmatch, paths)):
            files.setdefault(match[1], []).append(match)
        for folder, matches in files.items():
            self._signs[folder] = self._signs_of(folder)
            repository = _Repository(self._fs, folder, secrets)
            keys = {match[2] + match[3] for match in matches if match[2]}
            try:
                for cruft in (match[0] for match in matches if match[0].endswith(".mtimes")):
                    keys.update(repository.ids_in(cruft.removesuffix(".mtimes") + ".idx"))
                keys.update(repository.unpushed(self._commits[folder]))
            except (UnreadableError, OSError) as error:
                log().warning("the ids of packed git objects may not be masked", cause=str(error))
            secrets.learn_git_ids(repository.secret_ones(keys, self._judged, self._commits[folder]))
        for match in filter(None, map(_NAMED_BY_DIGEST.fullmatch, paths if secrets.git_ids else ())):
            if secrets.masker.holds_git_id(self._fs.read(match[0], MAX_OBJECT) or b""):
                secrets.learn_git_ids([match[1]])


class _Repository:
    def __init__(self, fs: Filesystem, folder: str, secrets: KnownSecrets) -> None:
        self._fs, self._secrets = fs, secrets
        self._checkout = Checkout(fs, folder, folder)
        self._objects = self._checkout.objects
        self._history = History(self._objects, _MAX_WORK)
        # For each object, the ones that name it, and under what name if they are trees.
        self._parents: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def ids_in(self, pack_index: str) -> Iterator[str]:
        data, size = self._fs.read(pack_index, MAX_OBJECT) or b"", self._checkout.config.id_size
        ids = data[_PACK_IDS : _PACK_IDS + size * int.from_bytes(data[_PACK_IDS - 4 : _PACK_IDS])]
        return (ids[at : at + size].hex() for at in range(0, len(ids), size))

    @cached_property
    def _pushed(self) -> set[str]:
        return self._history.commits_among(self._checkout.remote_tips())

    def unpushed(self, judged_commits: set[str]) -> Iterator[str]:
        """What the index, the refs and the reflogs reach. An amended commit is still in a reflog."""
        checkout = self._checkout
        if checkout.unsupported:
            return
        if index := checkout.index:
            yield from (entry.id for entry in map(index.get, checkout.staged()) if entry)
        logged = (entry.new for entries in checkout.refs.logs().values() for entry in entries)
        tips = {*checkout.refs.values().values(), *logged} - judged_commits
        if tips := {key for key in tips if object_id(key) and self._objects.has(key)}:
            known = self._pushed | set(filter(self._objects.has, judged_commits))
            yield from self._history.objects_beyond(tips, known)

    def secret_ones(self, keys: set[str], judged: set[str], judged_commits: set[str]) -> set[str]:
        """Those of `keys` that are not yet `judged` are added to it."""
        secrets, limit = self._secrets, self._objects.work + _MAX_WORK
        holders, commits = dict[str, set[bytes]](), set[str]()
        for key in keys - judged:
            if self._objects.work > limit:
                log().warning("there are too many unpushed git objects to mask the ids of all")
                break
            # It is damaged, too large or gone.
            with suppress(UnreadableError):
                kind, data = self._objects.read(key)
                if kind == b"tree":
                    for name, entry in self._objects.tree(key).items():
                        self._note(entry.id, key, name, keys)
                elif kind != b"blob":
                    commits.update([key] if kind == b"commit" else ())
                    for named in _NAMED_ID.findall(data):
                        self._note(named.decode(), key, "", keys)
                if values := secrets.guessable_in(data):
                    holders[key] = values
                judged.add(key)
        judged_commits |= commits
        pending = [key for key, values in holders.items() if not self._are_pushed(values, key, commits)]
        pending += (key for key in self._parents if key.encode() in secrets.git_ids)
        found: set[str] = set()
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                pending += (parent for parent, _ in self._parents.get(key, ()))
        return found

    def _note(self, key: str, parent: str, name: str, keys: set[str]) -> None:
        if key in keys or key.encode() in self._secrets.git_ids:
            self._parents[key].append((parent, name))

    def _are_pushed(self, values: set[bytes], key: str, commits: set[str]) -> bool:
        """Whether a pushed commit has the object, or the pushed version of its file has all the values."""
        with suppress(UnreadableError):
            if not self._pushed:
                return False
            paths = {path for path, entry in self._checkout.index or () if entry.id == key}
            pending = [(key, "")]
            for _ in range(_MAX_PLACES):
                if not pending:
                    break
                key, path = pending.pop()
                if key not in commits:
                    pending += ((up, f"{name}/{path}".strip("/")) for up, name in self._parents.get(key, ()))
                elif key in self._history.beyond([key], self._pushed):
                    paths.add(path)
                else:
                    return True
            if snapshot := self._checkout.snapshot(self._checkout.base_commit(0)):
                versions = [
                    snapshot.original(f"{self._checkout.top}/{path}") or b"" for path in paths if path
                ]
                return all(any(value in version for version in versions) for value in values)
        return False
