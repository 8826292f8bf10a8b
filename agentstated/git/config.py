"""A repository's configuration."""

import os
import re
from collections.abc import Iterator, Mapping

from agentstated import regex
from agentstated.git.parsing import UnreadableError

MAX_CONFIG = 1 << 20
_STATEMENT = regex.lazy(
    r"""\s*+(?: [#;][^\n]*+ | \Z
    | \[ (?P<section>[\w.-]++) (?:[ \t]++"(?P<subsection>(?:[^"\\\n]|\\.)*+)")? \]
    | (?P<name>[A-Za-z][\w-]*+) [ \t]*+
      (?:=(?P<value>(?:[^"\\\n#;]|\\[\s\S]|"(?:[^"\\\n]|\\[\s\S])*+")*+))? (?![^\n#;]) )""",
    re.VERBOSE | re.ASCII,
)
_PLAIN = regex.lazy(r"[\w/:@.+*~-]+")
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}
_KNOWN_EXTENSIONS = {
    "objectformat": ("sha1", "sha256"),
    "refstorage": ("files", "reftable"),
    **dict.fromkeys(("noop", "noop-v1", "partialclone", "preciousobjects"), ()),
    **dict.fromkeys(("relativeworktrees", "worktreeconfig"), ()),
}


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


def section_and_name(key: str) -> tuple[str, str]:
    return key.partition(".")[0], key.rpartition(".")[2]


def config_text(values: Mapping[str, list[str]]) -> bytes:
    """Settings as lines of a config file."""
    lines, current = [], None
    for key, listed in values.items():
        holder, _, name = key.rpartition(".")
        if holder != current:
            section, dot, subsection = holder.partition(".")
            lines.append(f"[{section} {_quoted(subsection)}]" if dot else f"[{section}]")
            current = holder
        lines += (f"\t{name} = {value if _PLAIN.fullmatch(value) else _quoted(value)}" for value in listed)
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
