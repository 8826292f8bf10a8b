"""Learns the secrets in credential and settings files, so that they are masked wherever they turn up."""

import binascii
import re
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import suppress
from stat import S_ISDIR

from agentstated import regex
from agentstated.fs.base import Filesystem
from agentstated.redact import detection
from agentstated.redact.credential_files import credential, is_git_config
from agentstated.redact.env import is_distinctive, live_secrets, name_kind
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.randomness import is_random

#: Where tools keep credentials under a home.
HOME_FILES = (
    *(".aws/credentials", ".aws/config", ".azure/msal_token_cache.json", ".boto", ".s3cfg"),
    *(".cache/huggingface/token", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials"),
    *(".config/gcloud/application_default_credentials.json", ".config/gh/hosts.yml"),
    *(".config/git/credentials", ".config/glab-cli/config.yml", ".config/rclone/rclone.conf"),
    *(".config/sops/age/keys.txt", ".docker/config.json", ".env", ".git-credentials", ".gitconfig"),
    *(".gradle/gradle.properties", ".kube/config", ".m2/settings.xml", ".my.cnf", ".netrc", ".npmrc"),
    *(".pgpass", ".pypirc", ".terraform.d/credentials.tfrc.json", ".terraformrc", ".vault-token"),
    ".claude.json",
)
_LARGEST = 16 << 20
_MOST_KEYS = 100

# These are stored, masked, but are known to be where people put secrets.
_SETTINGS_ENDINGS = (".env", ".tfvars", ".tfvars.json", "/.claude/settings.json")
_SETTINGS_NAMES = {"credentials"} | {
    f"{stem}.{ending}"
    for stem in ("secret", "secrets", "credentials")
    for ending in ("json", "toml", "yaml", "yml")
}
_SETTING = regex.lazy(
    r"""(?m)(?:^|[{,])[ \t-]*+(?:export[ \t]++)?(?://\S*:)?["']?([A-Za-z_][\w.-]{0,63}+)["']?"""
    r"""[ \t]*+[=:][ \t]*+"""
    r"""(?:"((?:[^"\\]++|\\.){0,4096}+)"|'([^']{0,16384}+)'|([^\s{\[]\S*+(?: ++[^\s#]\S*+)*+))"""
)
# Docker and npm keep `user:password` in base64.
_LOGIN = regex.lazy(r"""(?:"auth"|_auth) ?[:=] ?"?([A-Za-z0-9+/]{12,}+=*+)""")
_NETRC = regex.lazy(r"\bpassword\s++(\S++)")
_PGPASS = regex.lazy(r"(?m)^(?!#)(?:(?:[^:\\\n]|\\.)*+:){4}([^\r\n]++)")
_ONE_TOKEN = regex.lazy(r"\s*+([^\s=:]{16,}+=*+)\s*+")


def holds_credentials(path: str) -> bool:
    """Whether a file, by its path, is one to learn from. It may be one that is stored too."""
    name = path.rpartition("/")[2]
    if credential(path) or name in _SETTINGS_NAMES or path.endswith(_SETTINGS_ENDINGS):
        return True
    return name == "config" and is_git_config(path)


def learn_file(
    fs: Filesystem, path: str, secrets: KnownSecrets, pushed: Callable[[], bytes | None] | None = None
) -> None:
    """`pushed` gives the file as the pushed history has it, which is no secret. Raises `OSError`."""
    found = secrets_in(path, fs.read_if_there(path, _LARGEST) or b"", secrets)
    if found and pushed and (public := pushed()):
        public_values = secrets_in(path, public, secrets)
        found = {value: name for value, name in found.items() if value not in public_values}
    secrets.learn(found)


def learn_home(fs: Filesystem, home: str, secrets: KnownSecrets) -> dict[str, OSError]:
    """Learn from the usual files under a home, and return those that could not be read."""
    home, failures = home.rstrip("/"), {}
    try:
        present = fs.scan(fs.resolve(home or "/")) or {}
        keys = fs.scan(fs.resolve(f"{home}/.ssh")) or {} if ".ssh" in present else {}
    except OSError as error:
        return {home: error}
    names = [name for name in HOME_FILES if name.partition("/")[0] in present]
    names += [f".ssh/{name}" for name, stat in sorted(keys.items())[:_MOST_KEYS] if not S_ISDIR(stat.mode)]
    for name in names:
        try:
            learn_file(fs, f"{home}/{name}", secrets)
        except OSError as error:
            failures[f"{home}/{name}"] = error
    return failures


def secrets_in(path: str, data: bytes, secrets: KnownSecrets) -> dict[bytes, str]:
    """Each secret in a credential file, with the name of its setting, or else of the file."""
    file, found = path.rpartition("/")[2], dict[bytes, str]()
    if b"\0" in data[:4096]:
        return found
    text = data.decode(errors="surrogateescape")
    for name, value in _settings(text):
        values = live_secrets({name: value}, secrets.always)
        whole = value.strip().encode(errors="surrogateescape")
        # Many a setting called `key` or `token_source` holds an ordinary name. Few variables do.
        if not (
            name.isupper() or name in secrets.always or name_kind(name) == "password" or is_random(whole[:64])
        ):
            values.pop(whole, None)
        found |= values
    unnamed = [
        data[start:end].decode(errors="surrogateescape") for start, end, _ in detection.find(data + b"\n")
    ]
    for login in _LOGIN.findall(text):
        with suppress(binascii.Error):
            unnamed.append(b64decode(login).decode(errors="surrogateescape").partition(":")[2])
    if file.endswith("netrc"):
        unnamed += _NETRC.findall(text)
    elif file == ".pgpass":
        unnamed += _PGPASS.findall(text)
    elif "token" in file and (token := _ONE_TOKEN.fullmatch(text)):
        unnamed.append(token[1])
    for value in unnamed:
        if is_distinctive(value, 8):
            found.setdefault(value.encode(errors="surrogateescape"), file)
    return found


def _settings(text: str) -> Iterator[tuple[str, str]]:
    """Names and values, as dotenv, INI, TOML, YAML and JSON write them."""
    for name, double, single, bare in (match.groups("") for match in _SETTING.finditer(text)):
        value = double or single or bare
        if not value.startswith(("$", "<", "{{")):
            yield name, value
            if "\\" in double:
                yield name, re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], double)
