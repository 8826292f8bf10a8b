"""Files and folders that hold credentials, and so are never stored."""

import re
from functools import lru_cache

from agentstated import regex

CREDENTIAL_FOLDER = "credential folder"
CREDENTIAL_FILE = "credential file"

_CREDENTIAL_FOLDERS = frozenset(
    {".aws", ".ssh", ".gnupg", ".kube", ".docker", ".azure", ".oci", ".password-store"}
)
_CREDENTIAL_SUBFOLDERS = tuple(
    f"/.config/{name}/" for name in ("gcloud", "gh", "glab-cli", "op", "rclone", "sops")
)

_CREDENTIAL_NAME = regex.lazy(
    r"""(?:
        \.env(?:\..*)? | \.envrc | \.dev\.vars
      | \.?(?:prod(?:uction)?|staging|dev(?:elopment)?|local|secrets?|credentials)\.env
      | id_(?:rsa|dsa|ecdsa|ed25519)(?:[-_][^.]*)?(?:\.(?:bak|old|key|pem))? | ssh_host_\w+_key
      | \.credentials\.json(?:\..*)? | \.claude\.json(?:\..*)? | \.mcp\.json | settings\.local\.json
      | [._]netrc | \.(?:npmrc|pypirc|git-credentials|pgpass|my\.cnf|htpasswd|vault-token)
      | \.(?:s3cfg|boto|dockercfg|terraformrc) | credentials\.tfrc\.json
      | application_default_credentials\.json | kubeconfig | gha-creds-.*
    )""",
    re.VERBOSE | re.DOTALL,
)
_CREDENTIAL_ENDINGS = (
    *(".p12", ".pfx", ".jks", ".keystore", ".ppk", ".kdbx", ".keytab"),
    *("/.cargo/credentials", "/.cargo/credentials.toml", "/.gem/credentials", "/.config/git/credentials"),
    "/.codex/auth.json",
)
_EXAMPLES = frozenset({"example", "sample", "template", "dist", "tmpl", "tpl"})
_TEMPORARY = regex.lazy(r"\.tmp\.[0-9]+\.[0-9a-f]+\Z")

# OpenSSL puts "Bag Attributes" or curve parameters before a key, and a bundle may put certificates there.
_PRIVATE_KEY = regex.lazy(
    rb"(?:\xef\xbb\xbf)?(?:\s++|#[^\n]*+|(?:Bag|Key) Attributes[^\n]*+(?:\n[ \t][^\n]*+)*+"
    rb"|(?:subject|issuer)=[^\n]*+"
    rb"|-----BEGIN (?:EC PARAMETERS|CERTIFICATE)-----[^-]*+-----END [A-Z ]++-----)*+"
    rb"(?:-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----|---- BEGIN SSH2 ENCRYPTED PRIVATE KEY"
    rb"|PuTTY-User-Key-File-[0-9]|AGE-SECRET-KEY-1)"
)
_SERVICE_ACCOUNT = regex.lazy(rb'\s*+\{[^{]*?"private_key"\s*+:\s*+"-----BEGIN ')

_GIT_NAMES = ("/config", "/config.worktree", "/FETCH_HEAD")
_EXTRA_HEADER = regex.lazy(
    rb"(?im)^([ \t]*+\[[^\n]*?\])?[ \t]*+extraheader[ \t]*+=(?:\\\r?\n|\\.|[^\n])*+(\n?)"
)
_USER_INFO = regex.lazy(rb"(?i)(https?)?://([^\s/\"]*)@")
_TOKEN_AS_USER = regex.lazy(rb"[\w.%=+-]{20,}")
_HELPER_PASSWORD = regex.lazy(rb"(?i)(password=)[^\s\"'\\;$]++")


def is_credential_folder(path: str) -> bool:
    return path.rpartition("/")[2] in _CREDENTIAL_FOLDERS or f"/{path}/".endswith(_CREDENTIAL_SUBFOLDERS)


@lru_cache(4)
def is_credential_file(path: str) -> bool:
    """Judged by its name alone. A scan asks about each file more than once."""
    if ".tmp." in path:
        path = _TEMPORARY.sub("", path)
    name = path.rpartition("/")[2]
    if _CREDENTIAL_NAME.fullmatch(name):
        return name.rpartition(".")[2] not in _EXAMPLES
    return path.endswith(_CREDENTIAL_ENDINGS)


def credential(path: str) -> str | None:
    """Why a path must stay behind, for its own name or that of a folder above it. None if it need not."""
    if "/." in (enclosed := f"/{path}/") and (
        not _CREDENTIAL_FOLDERS.isdisjoint(path.split("/"))
        or ("/.config/" in enclosed and any(folder in enclosed for folder in _CREDENTIAL_SUBFOLDERS))
    ):
        return CREDENTIAL_FOLDER
    return CREDENTIAL_FILE if is_credential_file(path) else None


def is_private_key(head: bytes) -> bool:
    """Whether a file that starts with `head` is a private key, rather than text that mentions one."""
    return bool(_PRIVATE_KEY.match(head) or _SERVICE_ACCOUNT.match(head))


def is_git_config(path: str) -> bool:
    """Whether git records remote URLs in this file, so that it must pass through `scrub_git_config`."""
    if "git" not in path:
        return False
    path = f"/{path}"
    if path.endswith(("/.gitconfig", "/.gitmodules", "/.config/git/config")):
        return True
    _, git, inside = path.rpartition(".git/")
    # A reflog quotes the arguments of `git pull`, URL and all.
    inside = f"/{inside}"
    return bool(git) and (inside.endswith((*_GIT_NAMES, "/logs/HEAD")) or "/logs/refs/" in inside)


def scrub_git_config(data: bytes) -> bytes:
    """`data` without the credentials in its URLs and helpers, and without `extraheader` settings."""
    data = _EXTRA_HEADER.sub(lambda line: line[1] + line[2] if line[1] else b"", data)
    return _HELPER_PASSWORD.sub(rb"\1", _USER_INFO.sub(_without_credentials, data))


def url_credentials(data: bytes) -> list[tuple[int, int]]:
    """Where the URLs have what `scrub_git_config` would take out, for a file that must keep its size."""
    return [url.span(2) for url in _USER_INFO.finditer(data) if _without_credentials(url) != url[0]]


def _without_credentials(url: re.Match[bytes]) -> bytes:
    web, (user, colon, _) = url[1], url[2].partition(b":")
    if not web:
        return b"://%s@" % user
    # Hosts take a token in either position, so the user name goes along with the password.
    return web + b"://" if colon or _TOKEN_AS_USER.fullmatch(user) else url[0]
