"""A repository's configuration, and what in a repository makes git run code."""

import os
import re
from collections.abc import Collection, Iterator
from io import BytesIO

from agentstated.git.parsing import UnreadableError
from agentstated.paths import parents

MAX_CONFIG = 1 << 20
_STATEMENT = re.compile(
    r"""\s*+(?: [#;][^\n]*+ | \Z
    | \[ (?P<section>[\w.-]++) (?:[ \t]++"(?P<subsection>(?:[^"\\\n]|\\.)*+)")? \]
    | (?P<name>[A-Za-z][\w-]*+) [ \t]*+
      (?:=(?P<value>(?:[^"\\\n#;]|\\[\s\S]|"(?:[^"\\\n]|\\[\s\S])*+")*+))? (?![^\n#;]) )""",
    re.VERBOSE | re.ASCII,
)
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}
_KNOWN_EXTENSIONS = {
    "objectformat": ("sha1", "sha256"),
    "refstorage": ("files", "reftable"),
    **dict.fromkeys(("noop", "noop-v1", "partialclone", "preciousobjects"), ()),
    **dict.fromkeys(("relativeworktrees", "worktreeconfig"), ()),
}

_USER_CONFIG = ("/.gitconfig", "/.config/git/config")
_RUNS_CODE = re.compile(
    r"commondir|(?:(?:worktrees|modules)/.+/)?(?:hooks(?:/(?!.*\.sample$).*)?|config(?:\.worktree)?)",
    re.DOTALL,
)
_HARMLESS = {
    b"core": {
        b"repositoryformatversion",
        b"filemode",
        b"bare",
        b"logallrefupdates",
        b"ignorecase",
        b"symlinks",
        b"autocrlf",
    },
    b"extensions": {b"objectformat", b"refstorage"},
    b"remote": {b"url", b"fetch"},
    b"branch": {b"remote", b"merge"},
    b"user": {b"name", b"email"},
}
# `ext::` and its kin name a program.
_HELPER = re.compile(rb"-|[\w+.-]*::")


class Config:
    """The settings of one file, by keys such as "remote.origin.url". Included files are not read."""

    def __init__(self, data: bytes = b"") -> None:
        """Raises `UnreadableError`."""
        self.values: dict[str, list[str]] = {}
        for key, value in _settings(os.fsdecode(data).removeprefix("\ufeff").replace("\r\n", "\n")):
            self.values.setdefault(key, []).append(value)

    def get(self, key: str) -> str:
        return self.values.get(key, [""])[-1]

    def is_true(self, key: str) -> bool:
        return self.get(key).lower() in ("true", "yes", "on", "1")

    @property
    def id_size(self) -> int:
        return 32 if self.get("extensions.objectformat") == "sha256" else 20

    @property
    def reftable(self) -> bool:
        return self.get("extensions.refstorage") == "reftable"

    def check_format(self) -> None:
        """Raise `UnreadableError` if the repository has a form that is not known here."""
        if (version := self.get("core.repositoryformatversion")) not in ("", "0", "1"):
            raise UnreadableError(f"the repository has the unknown format version {version[:40]!r}")
        for key in self.values:
            section, _, name = key.partition(".")
            if section == "extensions" and version == "1":
                known = _KNOWN_EXTENSIONS.get(name)
                if known is None or (known and self.get(key) not in known):
                    setting = f"{name} = {self.get(key)}"
                    raise UnreadableError(f"the repository has the unknown extension {setting[:80]!r}")


def _settings(text: str) -> Iterator[tuple[str, str]]:
    at, section = 0, ""
    while at < len(text):
        if not (found := _STATEMENT.match(text, at)) or len(section) > 1024:
            raise UnreadableError("the repository's config is damaged")
        at = found.end()
        if found["section"]:
            section = found["section"].lower()
            if found["subsection"] is not None:
                section += "." + re.sub(r"\\(.)", r"\1", found["subsection"])
        elif found["name"]:
            value = "true" if found["value"] is None else found["value"].strip(" \t")
            plain = re.sub(r'(?s)"|\\(.)', lambda m: _ESCAPES.get(m[1], m[1] or ""), value)
            yield f"{section}.{found['name'].lower()}", plain


def runs_code(path: str, git_folders: Collection[str]) -> bool:
    if "hooks" not in path and "config" not in path and "commondir" not in path:
        return False
    holders = (folder for folder in parents(path) if folder in git_folders)
    return path.endswith(_USER_CONFIG) or any(_RUNS_CODE.fullmatch(path, len(f) + 1) for f in holders)


def harmless_config(data: bytes) -> bytes:
    """The settings that describe a repository, without any that name a program or another file."""
    from dulwich.config import ConfigFile

    kept, output = ConfigFile(), BytesIO()
    try:
        config = ConfigFile.from_file(BytesIO(data), expand_includes=False)
    except ValueError:
        return b""
    for section in config.sections():
        for name, value in config.items(section):
            if name.lower() in _HARMLESS.get(section[0].lower(), ()) and not _HELPER.match(value):
                kept.add(section, name, value)
    kept.write_to_file(output)
    return output.getvalue()
