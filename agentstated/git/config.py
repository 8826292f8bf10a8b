"""What in a repository makes git run code. None of it may reach the host through a bind mount."""

import re
from collections.abc import Collection
from io import BytesIO

from agentstated.paths import parents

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
