"""As much of `docker run`'s command line as `run` has to understand. The rest goes to Docker as it came."""

import csv
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agentstated.errors import UsageError

# Whether other flags take a value is looked up in the help of the installed command, which costs a process.
_SWITCHES = frozenset(
    {
        *("--detach", "--disable-content-trust", "--help", "--init", "--interactive", "--no-healthcheck"),
        *("--privileged", "--publish-all", "--quiet", "--read-only", "--rm", "--sig-proxy", "--tty"),
    }
)
# The usual ones, and those that the help leaves out.
_VALUED = frozenset(
    {
        *("--attach", "--entrypoint", "--env", "--env-file", "--label", "--mount", "--name", "--network"),
        *("--restart", "--tmpfs", "--user", "--volume", "--workdir", "--net", "--net-alias", "--dns-opt"),
    }
)
# In the help, one space and a type follow a flag that needs a value. `[=...]` after it makes that optional.
_HELP_LINE = re.compile(r"^ +(?:-\w, )?(--[\w-]+)( \S+)?(?:  |$)", re.MULTILINE)
# What confines the container's image.
_LIMITS = frozenset({"--cpus", "-m", "--memory", "--pids-limit", "--platform", "--runtime", "--userns"})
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
_NOT_MOUNT_OPTIONS = frozenset({"mode", "uid", "gid", "tmpcopyup", "notmpcopyup", "U"})
_TRUTH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class Flag(NamedTuple):
    name: str
    value: str


class Tmpfs(NamedTuple):
    path: str
    mode: int = 0o1777
    uid: int = 0
    gid: int = 0
    # Its other mount options.
    options: tuple[str, ...] = ()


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

    def with_volumes(
        self, wanted: Callable[[str], bool], prefix: str
    ) -> tuple["Arguments", dict[str, Tmpfs]]:
        """A named volume in place of each writable tmpfs whose path is wanted, and those by their names."""
        flags, volumes = [], dict[str, Tmpfs]()
        for flag in self.flags:
            if (tmpfs := _tmpfs(flag)) and wanted(tmpfs.path):
                if ":" in tmpfs.path:
                    raise UsageError(
                        f"`run` cannot keep the tmpfs at {tmpfs.path}: drop the colon from its path"
                    )
                volumes[name := f"{prefix}{len(volumes)}"] = tmpfs
                flag = Flag("--volume", f"{name}:{tmpfs.path}:nocopy")
            flags.append(flag)
        return replace(self, flags=tuple(flags)), volumes

    def limits(self) -> list[str]:
        return [f"{name}={value}" for name, value in self.flags if name in _LIMITS]

    def for_create(self) -> list[str]:
        kept = (flag for flag in self.flags if flag.name not in _OURS)
        words = [
            word
            for name, value in kept
            for word in ([f"{name}={value}"] if name[1] == "-" else [name, value])
        ]
        return [*words, "--", *self.rest]


def parse(words: Sequence[str], help_text: Callable[[], str]) -> Arguments:
    """`help_text` gives what `docker run --help` prints."""
    remaining = iter(words)
    flags: list[Flag] = []
    rest: list[str] = []
    for word in remaining:
        if word == "--" or word == "-" or not word.startswith("-"):
            rest = list(remaining) if word == "--" else [word, *remaining]
        else:
            flags += _flags(word, remaining, help_text)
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


def _flags(word: str, remaining: Iterator[str], help_text: Callable[[], str]) -> Iterator[Flag]:
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        if equals or name in _SWITCHES | _VALUED:
            yield _flag(name, value if equals else None, remaining)
        elif (kind := dict(_HELP_LINE.findall(help_text())).get(name)) is None:
            raise UsageError(f"`docker run --help` lists no {name}: if it exists, write {name}=VALUE")
        elif kind and "[=" not in kind:
            yield _flag(name, None, remaining)
        else:
            yield Flag(name, kind.partition("[=")[2].strip('"]') or "true")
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
            words = (word for word in text.split(",") if word)
            others = tuple(word for word in words if word.partition("=")[0] not in _NOT_MOUNT_OPTIONS)
        elif flag.name == "--mount":
            fields = (field.partition("=") for field in next(csv.reader([flag.value])))
            options = {key.lower().removeprefix("tmpfs-"): value for key, _, value in fields}
            path = options.get("dst") or options.get("target") or options.get("destination", "")
            read_only = options.get("readonly", options.get("ro", "false"))
            writable = options.get("type", "").lower() == "tmpfs" and not _TRUTH.get(read_only.lower(), True)
            others = (f"size={_size(options['size'])}",) if "size" in options else ()
        else:
            return None
        mode, uid, gid = options.get("mode", "1777"), options.get("uid", "0"), options.get("gid", "0")
        found = Tmpfs(posixpath.normpath(path), int(mode, 8), int(uid), int(gid), others)
        if min(found.mode, found.uid, found.gid) < 0:
            raise ValueError
    except (ValueError, csv.Error):
        raise UsageError(f"cannot read {flag.name} {flag.value!r}: see `docker run --help`") from None
    return found if writable and path.startswith("/") else None


def _size(text: str) -> int:
    """As --mount reads it: 1.5g, 64m and 64MiB all count in powers of 1,024."""
    if not (match := re.fullmatch(r"([\d.]+) ?([kmgtp]?)i?b?", text.lower())):
        raise ValueError
    return int(float(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))
