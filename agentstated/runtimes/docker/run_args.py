"""As much of `docker run`'s command line as `run` has to understand. The rest goes to Docker as it came."""

import csv
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agentstated.errors import UsageError

# Every other flag takes a value.
_SWITCHES = frozenset(
    {
        *("--detach", "--disable-content-trust", "--help", "--init", "--interactive", "--no-healthcheck"),
        *("--oom-kill-disable", "--privileged", "--publish-all", "--quiet", "--read-only", "--rm"),
        *("--sig-proxy", "--tty", "--use-api-socket"),
    }
)
_LONG = {
    "-a": "--attach",
    "-d": "--detach",
    "-i": "--interactive",
    "-P": "--publish-all",
    "-q": "--quiet",
    "-t": "--tty",
}
# `docker create` either lacks these or would act on them too early.
_OURS = frozenset({"--detach", "--detach-keys", "--rm", "--sig-proxy"})
_TRUTH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class Flag(NamedTuple):
    name: str
    value: str


class Tmpfs(NamedTuple):
    path: str
    mode: int = 0o1777
    uid: int = 0
    gid: int = 0


@dataclass(frozen=True)
class Arguments:
    flags: tuple[Flag, ...]
    # The image, and all that follows it.
    rest: tuple[str, ...]

    def values(self, name: str) -> list[str]:
        return [flag.value for flag in self.flags if flag.name == name]

    def switch(self, name: str, default: bool = False) -> bool:
        return _TRUTH[values[-1].lower()] if (values := self.values(name)) else default

    def labelled(self, labels: Mapping[str, str]) -> "Arguments":
        added = (Flag("--label", f"{key}={value}") for key, value in labels.items())
        return replace(self, flags=(*self.flags, *added))

    def with_volumes(self, wanted: Callable[[str], bool]) -> tuple["Arguments", list[Tmpfs]]:
        """An empty anonymous volume in place of each writable tmpfs whose path is wanted."""
        flags, changed = [], []
        for flag in self.flags:
            if (tmpfs := _tmpfs(flag)) and wanted(tmpfs.path):
                changed.append(tmpfs)
                target = tmpfs.path.replace('"', '""')
                flag = Flag("--mount", f'type=volume,"dst={target}",volume-nocopy,volume-driver=local')
            flags.append(flag)
        return replace(self, flags=tuple(flags)), changed

    def for_create(self) -> list[str]:
        kept = (flag for flag in self.flags if flag.name not in _OURS)
        words = [
            word
            for name, value in kept
            for word in ([f"{name}={value}"] if name[1] == "-" else [name, value])
        ]
        return [*words, "--", *self.rest]


def parse(words: Sequence[str]) -> Arguments:
    remaining = iter(words)
    flags: list[Flag] = []
    rest: list[str] = []
    for word in remaining:
        if word == "--" or word == "-" or not word.startswith("-"):
            rest = [word] * (word != "--") + list(remaining)
        else:
            flags += _flags(word, remaining)
    arguments = Arguments(tuple(flags), tuple(rest))
    if arguments.switch("--help"):
        raise UsageError("see `docker run --help` for what may follow --")
    if not rest:
        raise UsageError("name an image after --, as for `docker run`; see `agentstated run --help`")
    if rest[:2] == ["docker", "run"] or rest[0] == "run":
        raise UsageError("after --, give only what would follow `docker run`")
    for flag in flags:
        _tmpfs(flag)
    if arguments.switch("--detach"):
        raise UsageError("`run` stays with its container to store its end: drop -d, or use the daemon")
    if arguments.values("--restart")[-1:] not in ([], ["no"]):
        raise UsageError("`run` removes its container when it ends: drop --restart, or use the daemon")
    return arguments


def _flags(word: str, remaining: Iterator[str]) -> Iterator[Flag]:
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        yield _flag(name, value if equals else None, remaining)
        return
    for end, letter in enumerate(word[1:], 2):
        name, tail = _LONG.get(f"-{letter}", f"-{letter}"), word[end:]
        if name not in _SWITCHES or tail.startswith("="):
            yield _flag(name, tail.removeprefix("=") if tail else None, remaining)
            return
        yield Flag(name, "true")


def _flag(name: str, value: str | None, remaining: Iterator[str]) -> Flag:
    if value is None:
        value = "true" if name in _SWITCHES else next(remaining, None)
    if value is None:
        raise UsageError(f"Docker's {name} needs a value")
    if name in _SWITCHES and value.lower() not in _TRUTH:
        raise UsageError(f"Docker's {name} takes true or false, not {value!r}")
    return Flag(name, value)


def _tmpfs(flag: Flag) -> Tmpfs | None:
    try:
        if flag.name == "--tmpfs":
            path, _, text = flag.value.partition(":")
            options = dict(option.partition("=")[::2] for option in text.split(","))
            writable = "ro" not in options
        elif flag.name == "--mount":
            fields = (field.partition("=") for field in next(csv.reader([flag.value])))
            options = {key.lower().removeprefix("tmpfs-"): value for key, _, value in fields}
            path = options.get("dst") or options.get("target") or options.get("destination", "")
            read_only = options.get("readonly", options.get("ro", "false"))
            writable = options.get("type", "").lower() == "tmpfs" and not _TRUTH.get(read_only.lower(), True)
        else:
            return None
        mode, uid, gid = options.get("mode", "1777"), options.get("uid", "0"), options.get("gid", "0")
        found = Tmpfs(posixpath.normpath(path), int(mode, 8), int(uid), int(gid))
        if min(found[1:]) < 0:
            raise ValueError
    except (ValueError, csv.Error):
        raise UsageError(f"cannot read {flag.name} {flag.value!r}: see `docker run --help`") from None
    return found if writable and path.startswith("/") else None
