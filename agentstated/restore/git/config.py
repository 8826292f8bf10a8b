"""Restoring git's configuration and hooks. Nothing that makes git run code may reach the host."""

import re
from collections.abc import Collection

from agentstated import regex
from agentstated.git.config import Config, section_and_name
from agentstated.paths import parents

_USER_CONFIG = ("/.gitconfig", "/.config/git/config", "/config.worktree")
# The host's filesystem may not tell capitals from small letters.
_RUNS_CODE = regex.lazy(
    r"commondir|(?:(?:worktrees|modules)/.+/)?(?:hooks(?:/(?!.*\.sample$).*)?|config)",
    re.DOTALL | re.IGNORECASE,
)
# They describe how one copy of a repository is stored, so the target's own stay.
_OF_THE_COPY = {
    "core": {"repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase", "symlinks"},
    "extensions": {"objectformat", "refstorage", "relativeworktrees"},
}
_HARMLESS = {
    "core": {*_OF_THE_COPY["core"], "autocrlf", "eol", "sparsecheckout", "sparsecheckoutcone", "splitindex"},
    "extensions": {*_OF_THE_COPY["extensions"], "partialclone", "worktreeconfig"},
    "index": {"sparse", "version"},
    "remote": {"url", "fetch", "tagopt", "promisor", "partialclonefilter"},
    "branch": {"remote", "merge"},
    "submodule": {"url", "active"},
    "user": {"name", "email"},
}
# A value such as `ext::command` or `--option` names a program.
_HELPER = regex.lazy(r"-|[\w+.-]*::")


def runs_code(path: str, git_folders: Collection[str]) -> bool:
    lower = path.lower()
    if "hooks" not in lower and "config" not in lower and "commondir" not in lower:
        return False
    holders = (folder for folder in parents(path) if folder in git_folders)
    return lower.endswith(_USER_CONFIG) or any(_RUNS_CODE.fullmatch(path, len(f) + 1) for f in holders)


def harmless(config: Config) -> dict[str, list[str]]:
    """The settings that describe a repository, without any that name a program or another file."""
    listed = ((key, values) for key, values in config.values.items() if _is_among(key, _HARMLESS))
    return {key: values for key, values in listed if not any(map(_HELPER.match, values))}


def additions(ours: Config, theirs: Config, on_host: bool) -> dict[str, list[str]]:
    """The session's settings that are to follow the target's own. On the host, they override none."""
    added = {}
    for key, values in (harmless(ours) if on_host else ours.values).items():
        section = section_and_name(key)[0]
        if _is_among(key, _OF_THE_COPY) or key == "core.worktree" or (on_host and section == "user"):
            continue
        # Some of a remote's or a branch's settings are lists, which a later value extends.
        may_override = not on_host and section not in ("remote", "branch")
        if key not in theirs.values or (may_override and values[-1] != theirs.get(key)):
            added[key] = values
    return added


def adds_nothing(theirs: Config, ours: Config) -> bool:
    """Whether the session's configuration can take the place of the target's."""
    same_form = (theirs.reftable, theirs.id_size) == (ours.reftable, ours.id_size)
    return same_form and all(
        {*values} <= {*ours.values.get(key, ())} for key, values in theirs.values.items()
    )


def _is_among(key: str, names: dict[str, set[str]]) -> bool:
    section, name = section_and_name(key)
    return name in names.get(section, ())
