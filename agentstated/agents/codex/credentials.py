"""The secrets in a config directory. None of the files that hold them is stored as it is."""

import re

from agentstated.agents.codex import locations
from agentstated.agents.decoding import login_tokens
from agentstated.fs.base import Filesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.learning import learn_file

FILES = (*locations.LOGINS, locations.SETTINGS, locations.VARIABLES)

_LARGEST = 4 << 20
# As bash, zsh and sh print them.
_EXPORT = re.compile(
    r"""(?m)^(?:export|(?:declare|typeset) -\w+) (\w+)=(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|(\S*+))"""
)


def learn(fs: Filesystem, path: str, secrets: KnownSecrets) -> None:
    """Read one of `FILES`, or a snapshot of the shell's variables. Raises `OSError`."""
    name = path.rpartition("/")[2]
    if name in (locations.SETTINGS, locations.VARIABLES):
        learn_file(fs, path, secrets)
    elif name in locations.LOGINS:
        secrets.learn_login(login_tokens(fs.read_if_there(path, _LARGEST) or b""))
    else:
        text = (fs.read_if_there(path, _LARGEST) or b"").decode(errors="surrogateescape")
        found = _EXPORT.findall(text)
        secrets.learn_environment({n: re.sub(r'\\([\\"$`])', r"\1", a) or b or c for n, a, b, c in found})
