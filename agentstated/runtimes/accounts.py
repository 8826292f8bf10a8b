"""Who a container's user is, as Docker works it out from /etc/passwd and /etc/group."""

from typing import NamedTuple

from agentstated import regex
from agentstated.errors import UsageError
from agentstated.paths import absolute, within

_NUMBER = regex.lazy(r"[0-9]{1,9}")
_PASSWD = regex.lazy(r"(?m)^([^:\n]*):[^:\n]*:([0-9]{1,9}):([0-9]{1,9}):[^:\n]*:([^:\n]*)")
_GROUP = regex.lazy(r"(?m)^([^:\n]*):[^:\n]*:([0-9]{1,9})(?::|$)")


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str


class Accounts:
    def __init__(self, passwd: str = "", group: str = "") -> None:
        self.listed = [
            Account(name, int(uid), int(gid), absolute(home) or "/")
            for name, uid, gid, home in _PASSWD.findall(passwd)
        ]
        self._groups = {"root": 0} | {name: int(gid) for name, gid in _GROUP.findall(group)}

    def find(self, user: str) -> Account:
        """`user` is a name or a uid, perhaps with `:group`. Nothing means root."""
        name, _, group = user.partition(":")
        uid = 0 if name in ("", "root") else int(name) if _NUMBER.fullmatch(name) else None
        account = next((a for a in self.listed if a.name == name or a.uid == uid), None)
        if account is None:
            if uid is None:
                raise UsageError(f"the target's /etc/passwd has no user {name!r}: give a uid with --user")
            account = Account(name, uid, 0, "/" if uid else "/root")
        if not group:
            return account
        gid = int(group) if _NUMBER.fullmatch(group) else self._groups.get(group)
        if gid is None:
            raise UsageError(f"the target's /etc/group has no group {group!r}: give a gid with --user")
        return account._replace(gid=gid)

    def likely_owner(self, path: str, user: str, home: str | None) -> Account:
        """Whoever has the path in their home, or else the container's `user`, whose HOME is `home`."""
        holders = [account for account in self.listed if within(path, account.home)]
        owner = max(holders, key=lambda account: len(account.home), default=None)
        return owner if owner and owner.home not in ("/", home) else self.find(user)
