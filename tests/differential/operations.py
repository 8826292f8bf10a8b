"""Random file and git operations, each as one line of shell.

Paths are chosen from an estimate of the tree, which does not follow what git does to it. So some lines fail,
and the turn goes on.
"""

import posixpath
from shlex import quote

from tests.rig.agents import WORK

# What a checkout or an image starts with. A path that ends in .sh is executable.
BASE_FILES = ("README.md", "run.sh", "two.py", "src/a.py", "src/b.py", "src/deep/c.py", "docs/guide.md")
# These are stored only if git tracks them.
EXCLUDED_NAMES = (".npmrc", ".env.test", "src/.npmrc", "node_modules/x", "src/node_modules/pad/index.js")
IGNORED_NAMES = ("build", "debug.log")
NAMES = ("a", "b", "c", "lib", "src", "new.py", "notes.md", "data.bin", "two.py", ".hidden", "Makefile")
# \udcff is the byte 0xff, which is not UTF-8.
ODD_NAMES = (
    "a b",
    "-rf",
    "naïve ☃",
    "it's",
    'say"',
    "two\nlines",
    "*",
    "[x]",
    "back\\",
    "\udcff",
    "100%",
    "A",
)
ODD_NAMES += ("dot.", " ", "#x", "!y", "$(z)", "n" * 200)
BRANCHES = ("main", "topic", "fix/one")
FILE_MODES = ("600", "640", "644", "664", "700", "755", "444")
FOLDER_MODES = ("700", "750", "755", "775", "555")

FILE_OPERATIONS = {
    "create": 5, "overwrite": 3, "overwrite_keeping_size_and_time": 3, "replace_by_rename": 1, "append": 3,
    "truncate": 1, "delete": 3, "delete_folder": 1, "remake_folder": 1, "rename": 3, "rename_folder": 2,
    "swap": 2, "swap_folders": 1, "change_type": 3, "symlink": 2, "chmod": 2, "chmod_folder": 1,
    "empty_folder": 2, "hard_link": 2, "sparse": 1, "large": 1, "old_file": 2, "copy_folder": 1,
}  # fmt: skip
GIT_OPERATIONS = {
    "add": 3, "commit": 6, "amend": 1, "branch": 2, "checkout": 3, "stash": 3, "reset": 3, "git_mv": 2,
    "git_rm": 2, "tag": 1, "gc": 1, "merge": 2, "push": 2, "track_excluded": 2,
}  # fmt: skip


def word(path):
    """A path as one word on one line. The shell is busybox's, which knows $'...'."""
    path = f"./{path}" if path.startswith("-") else path
    if path.isprintable():
        return quote(path)
    data = path.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\{b:03o}" for b in data) + "'"


class Operations:
    def __init__(self, random, *, files, git, remote, ignored, config):
        """`ignored`: make git-ignored files too. `config`: let git change its own configuration."""
        self._random, self._remote, self._config = random, remote, config
        self._weights = FILE_OPERATIONS | (GIT_OPERATIONS if git else {})
        self._names = NAMES + (IGNORED_NAMES if ignored else ())
        self._files, self._folders = set(), set()
        self._branches = {"main"}
        self._count = self._stashes = 0
        for path in files:
            self._add(path)

    def next(self):
        self._count += 1
        (name,) = self._random.choices(list(self._weights), list(self._weights.values()))
        return getattr(self, name)()

    # The estimate of the tree.

    def _any(self, *choices):
        return self._random.choice(choices)

    def _file(self):
        return self._any(*sorted(self._files)) if self._files else self._new()

    def _folder(self):
        return self._any(*sorted(self._folders)) if self._folders else self._new()

    def _new(self, outside=None):
        """A path that is free now, though it may have been used before."""
        parents = [folder for folder in sorted(self._folders) if not _under(folder, outside)]
        while True:
            parent = self._any("", self._any("", *parents), self._any("", *parents))
            path = posixpath.join(parent, self._any(*self._any(self._names, self._names, ODD_NAMES)))
            if path not in self._files and path not in self._folders:
                return path

    def _add(self, path, folder=False):
        (self._folders if folder else self._files).add(path)
        while path := posixpath.dirname(path):
            self._folders.add(path)

    def _added(self, folder=False):
        self._add(path := self._new(), folder)
        return word(path)

    def _remove(self, path):
        self._files = {file for file in self._files if not _under(file, path)}
        self._folders = {folder for folder in self._folders if not _under(folder, path)}
        return word(path)

    def _move(self, moves, keep=False):
        def moved(paths):
            new = {b + path[len(a) :] for path in paths for a, b in moves.items() if _under(path, a)}
            return new | {path for path in paths if keep or not any(_under(path, a) for a in moves)}

        self._files, self._folders = moved(self._files), moved(self._folders)

    def _renamed(self, source, keep=False):
        self._move({source: (target := self._new(outside=source))}, keep)
        return f"{word(source)} {word(target)}"

    def _text(self):
        """Most texts have one length, so that a size says nothing of the content."""
        return f"v{self._count:03}" * self._any(1, 1, 1, 3)

    # Files.

    def create(self):
        return f"echo {self._text()} > {self._added()}"

    def overwrite(self):
        return f"echo {self._text()} > {word(self._file())}"

    def overwrite_keeping_size_and_time(self):
        return f"edit_unseen {word(self._file())} {self._any(*'ABCDEFGH')}"

    def replace_by_rename(self):
        return f"echo {self._text()} > .new && mv -fT .new {word(self._file())}"

    def append(self):
        return f"echo {self._text()} >> {word(self._file())}"

    def truncate(self):
        return f"truncate -s {self._any(0, 0, 2)} {word(self._file())}"

    def delete(self):
        return f"rm -f {self._remove(self._file())}"

    def delete_folder(self):
        return f"rm -rf {self._remove(self._folder())}"

    def remake_folder(self):
        folder = self._remove(path := self._folder())
        self._add(file := f"{path}/{self._any('a.py', 'a')}")
        return f"rm -rf {folder} && mkdir {folder} && echo {self._text()} > {word(file)}"

    def rename(self):
        if self._any(True, False, False):
            target, source = self._file(), self._file()
            return f"mv -fT {self._remove(source)} {word(target)}"
        return f"mv -fT {self._renamed(self._file())}"

    def rename_folder(self):
        return f"mv -fT {self._renamed(self._folder())}"

    def copy_folder(self):
        return f"cp -aT {self._renamed(self._folder(), keep=True)}"

    def swap(self, a=None, b=None):
        a, b = a or self._file(), b or self._file()
        if _under(a, b) or _under(b, a):
            return self.create()
        self._move({a: b, b: a})
        return f"swap {word(a)} {word(b)}"

    def swap_folders(self):
        return self.swap(self._folder(), self._any(self._folder(), self._folder(), self._file()))

    def change_type(self):
        old = self._remove(path := self._any(self._file(), self._folder()))
        kind = self._any("file", "folder", "symlink")
        self._add(f"{path}/a" if kind == "folder" else path)
        make = {
            "file": f"echo {self._text()} > {old}",
            "folder": f"mkdir {old} && echo {self._text()} > {word(f'{path}/a')}",
            "symlink": f"ln -sn {self._link_target(path)} {old}",
        }
        return f"rm -rf {old} && {make[kind]}"

    def _link_target(self, link):
        target = self._any(self._file(), self._file(), self._folder(), "nowhere")
        relative = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{link}"))
        return word(self._any(relative, relative, relative, f"{WORK}/{target}", "/etc/passwd"))

    def symlink(self):
        target = self._link_target(link := self._new())
        self._add(link)
        return f"ln -sn {target} {word(link)}"

    def chmod(self):
        return f"set_mode -f {self._any(*FILE_MODES)} {word(self._file())}"

    def chmod_folder(self):
        return f"set_mode -d {self._any(*FOLDER_MODES)} {word(self._folder())}"

    def empty_folder(self):
        return f"mkdir -p {self._added(folder=True)}"

    def hard_link(self):
        return f"ln -T {word(self._file())} {self._added()}"

    def sparse(self):
        file = self._added()
        return f"truncate -s 1200000 {file}" + self._any("", f" && echo {self._text()} >> {file}")

    def large(self):
        return f"seq {self._count} {self._any(3000, 30000)} > {self._added()}"

    def old_file(self):
        file = self._any(self._added, lambda: word(self._file()))()
        return f"echo {self._text()} > {file} && touch -t {self._any('202001010000', '197101010000')} {file}"

    # Git.

    def add(self):
        return f"git add {self._any('-A', '-u', word(self._file()), f'-N {word(self._file())}')}"

    def commit(self):
        return f"{self._any('git add -A; ', 'git add -A; ', '')}git commit -qam c{self._count}"

    def amend(self):
        return f"git commit -qa --amend --allow-empty -m amended{self._count}"

    def branch(self):
        name = self._any(*BRANCHES[1:])
        if name in self._branches and self._any(True, False):
            self._branches.remove(name)
            return f"git branch -qD {name}"
        self._branches.add(name)
        return f"git checkout -qB {name}{self._any('', '', ' HEAD~')}"

    def _branch(self):
        return self._any(*sorted(self._branches))

    def checkout(self):
        branch = f"--no-guess {self._branch()}"
        return f"git checkout -q {self._any(branch, branch, f'-f {branch}', '--detach HEAD~', '-- .')}"

    def stash(self):
        if self._stashes and self._any(True, False):
            self._stashes -= 1
            return f"git stash {self._any('pop', 'pop', 'drop')} -q"
        self._stashes += 1
        return f"git stash {self._any('-q', '-qu')}"

    def reset(self):
        return f"git reset -q {self._any('--hard', '--soft', '--mixed')} {self._any('HEAD', 'HEAD~')}"

    def git_mv(self):
        return f"git mv {self._renamed(self._any(self._file(), self._file(), self._folder()))}"

    def git_rm(self):
        if self._any(True, False, False):
            return f"git rm -qrf --cached {word(self._file())}"
        return f"git rm -qrf {self._remove(self._any(self._file(), self._file(), self._folder()))}"

    def tag(self):
        return f"git tag {self._any('-f', '-f', '-f -m note', '-f -m note', '-d')} {self._any('v1', 'v2')}"

    def gc(self):
        return self._any("git gc -q --prune=now", "git gc -q", "git pack-refs --all")

    def merge(self):
        merge = f"git add -A; git commit -qm c{self._count}; git merge -q --no-edit {self._branch()}"
        return merge + self._any("", " --no-ff")

    def push(self):
        if not self._remote:
            return self.commit()
        return f"git push -qf {self._any('', '-u ') if self._config else ''}origin {self._branch()}"

    def track_excluded(self):
        self._add(path := self._any(*EXCLUDED_NAMES))
        return f"mkdir -p ./{posixpath.dirname(path)} && echo {self._text()} > {path} && git add -f {path}"


def _under(path, folder):
    return folder is not None and (path == folder or path.startswith(f"{folder}/"))
