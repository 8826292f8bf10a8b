"""What a turn saw at its beginning or its end."""

import difflib
import hashlib
import posixpath
import tarfile
from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Snapshot:
    # By path: its type, mode and owner, its content, and the other names of its inode.
    paths: dict[str, tuple[str, str, str]]
    # The transcript, and what git printed.
    lines: list[str]

    @classmethod
    def read(cls, stem):
        """From the two files that `look` in turn.sh wrote."""
        with tarfile.open(stem.with_suffix(".tar")) as tar:
            inodes = defaultdict(list)
            members = {posixpath.normpath(member.name): member for member in tar}
            # Git's own files are judged by what git says.
            members = {path: member for path, member in members.items() if path.split("/")[0] != ".git"}
            for path, member in members.items():
                inodes[posixpath.normpath(member.linkname) if member.islnk() else path].append(path)
            # The working directory's own mode and owner are the mount's or the image's.
            del inodes["."]
            paths = {}
            for first, names in inodes.items():
                member = members[first]
                kind = "folder" if member.isdir() else "symlink" if member.issym() else "file"
                content = describe(tar.extractfile(member).read()) if member.isfile() else member.linkname
                # A hard link to a symlink cannot be told from a copy by anything but its inode's number.
                links = f"one inode: {sorted(names)}" if len(names) > 1 and member.isfile() else ""
                paths |= dict.fromkeys(names, (f"{kind} {member.mode:o} {member.uid}", content, links))
        return cls(paths, stem.with_suffix(".txt").read_text(errors="backslashreplace").splitlines())

    def set_content(self, path, data):
        details, _, links = self.paths[path]
        self.paths[path] = (details, describe(data), links)

    def differences(self, found):
        def show(snapshot, path):
            return " ".join(snapshot.paths.get(path, ["nothing"])).strip()

        changed = sorted({path for path, _ in self.paths.items() ^ found.paths.items()})
        lines = [f"{path!a}: was {show(self, path)}; is {show(found, path)}" for path in changed]
        diff = list(difflib.unified_diff(self.lines, found.lines, lineterm="", n=0))[2:]
        return lines + [line for line in diff if not line.startswith("@@")]


def describe(data):
    return repr(data) if len(data) <= 40 else f"{len(data)} bytes, {hashlib.sha256(data).hexdigest()[:16]}"
