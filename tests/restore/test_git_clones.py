"""A session's difference from its base commit, restored into other clones. Real git makes and judges both."""

import hashlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from agentstated.archive.records import Base
from agentstated.fs.local import LocalFilesystem
from agentstated.git.checkout import Checkout
from agentstated.restore.restorer import RestoreOptions, restore
from agentstated.runtimes.container import Container, Mount, Workspace
from agentstated.spool.overlay import open_archive

HISTORY = """git init -qb main {options} origin; cd origin; mkdir src gone
for name in kept edited staged removed deleted src/a gone/b turns; do echo $name > $name; done
ln -s kept link; {extra}; git add .; git commit -qm first; git branch old; git tag -am old v0
echo 2 >> kept; echo 2 >> src/a; git rm -qr gone; echo run > run.sh; chmod +x run.sh
git add .; git commit -qm base"""
LATER = """cd origin; echo 3 >> kept; echo 3 >> edited; git rm -qr src run.sh turns link
mkdir -p new/deep turns; echo c > new/deep/c; echo t > turns/t; ln -s new src
git add .; git commit -qm later"""
WORK = """git checkout -qb feature; echo more >> edited; echo new > added; git rm -q removed; git add .
git commit -qm unpushed; git tag -am note v1; echo stashed >> staged; git stash -q
echo s >> staged; git add staged; echo u >> edited; echo u > untracked; rm deleted"""
VIEW = """git log --format='%H %s' HEAD v1; git status -sb; git diff; git diff --cached; git stash list
git rev-parse -q --verify @{-1} || :; git fsck --no-dangling 2>&1
find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort
find . -name .git -prune -o -type f -exec cksum {} + | sort"""


class Clones:
    """`work` holds first the session's checkout, and then the target."""

    def __init__(self, folder, stored):
        self.folder, self.stored, self.work = folder, stored, folder / "work"
        stored.layout = replace(stored.layout, work=str(self.work), uid=os.getuid(), gid=os.getgid())
        self.sh(
            "git config --global user.name A; git config --global user.email a@example.com;"
            "git config --global protocol.file.allow always; git config --global maintenance.auto false"
        )

    def sh(self, script, cwd=""):
        done = subprocess.run(["sh", "-ec", script], cwd=self.folder / cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def origin(self, options="", extra=":"):
        self.sh(HISTORY.format(options=options, extra=extra))

    def clone(self, options="", then=":"):
        shutil.rmtree(self.work, ignore_errors=True)
        self.sh(f"git clone -q {options} file://{self.folder}/origin work; cd work; {then}")

    def view(self, cwd="work"):
        return self.sh(VIEW, cwd)

    def capture(self, *tops):
        """Store each checkout as its difference from its base, and return what git shows of the first."""
        view = self.view(tops[0] if tops else "work")
        files, deleted, bases = {}, [], {}
        with LocalFilesystem.of_folder("/") as fs:
            for top in [self.folder / top for top in tops or ["work"]]:
                checkout = Checkout.at(fs, str(top))
                snapshot = checkout.snapshot(checkout.base_commit(time.time_ns()))
                bases[self.stored.layout.stored(str(top))] = Base("git", snapshot.commit)
                for pack in Path(checkout.common, "objects/pack").glob("*"):
                    files |= checkout.loose_copies(str(pack))
                paths = [
                    p
                    for folder in checkout.folders
                    for p in Path(folder).rglob("*")
                    if checkout.needs(str(p))
                ]
                for folder, names, leaves in os.walk(top):
                    listed = snapshot.listing(folder) or {}
                    deleted += [f"{folder}/{name}" for name in listed if name not in names + leaves]
                    names[:] = [n for n in names if n != ".git" and not Path(folder, n, ".git").exists()]
                    found = [Path(folder, name) for name in leaves]
                    paths += [path for path in found if not snapshot.holds(str(path), fs.stat(str(path)))]
                files |= {str(path): path.read_bytes() for path in paths if path.is_file()}
        stored = self.stored.layout.stored
        self.stored.commit(
            {stored(path): data for path, data in files.items()} | {self.stored.transcript: b"{}\n"},
            deleted=list(map(stored, deleted)),
            bases=bases,
        )
        return view

    def restore(self, mount="bind", **options):
        """Only the files under the test's own folder are asked for."""
        mounts = (Mount(str(self.folder), mount),)
        container = Container(
            "c" * 64, "c", Workspace("w", "label"), "source", user="agent", mounts=mounts, created_ns=1
        )
        settings = self.stored.settings
        session = open_archive(settings).session(self.stored.id)
        options = RestoreOptions(only=frozenset({"artifact"}), **{"workdir": str(self.work)} | options)
        with LocalFilesystem.of_folder("/") as fs:
            return restore(settings, session, session.branches[0].head, container, fs, options)

    def restore_exactly(self, view, cwd="work", **options):
        report = self.restore(**options)
        assert not report.partial, (report.conflicts, report.failed, report.broken)
        assert self.view(cwd) == view
        again = self.restore(**options)
        assert (again.written, again.deleted, again.partial) == ([], [], False)
        return report


@pytest.fixture
def clones(require, tmp_path, stored):
    require("git")
    (tmp_path / "clones").mkdir()
    return Clones(tmp_path / "clones", stored)


@pytest.mark.parametrize("target", [":", "git checkout -q old", "git checkout -q --detach HEAD~"])
def test_a_clone_at_another_commit_becomes_what_the_session_had(clones, target):
    clones.origin()
    clones.clone(then=WORK)
    view = clones.capture()
    clones.sh(LATER)
    clones.clone(then=target)
    clones.restore_exactly(view)
    assert clones.sh("git log -1 --format=%s origin/main", "work") == "later\n"


@pytest.mark.parametrize(
    ("ours", "theirs", "hashing"),
    [("reftable", "files", "sha1"), ("files", "reftable", "sha256"), ("reftable", "reftable", "sha1")],
)
def test_the_target_keeps_its_form_of_refs(clones, ours, theirs, hashing):
    clones.origin(f"--object-format={hashing}")
    clones.clone(
        f"--ref-format={ours}", f"{WORK}; git worktree add -q --detach side; cd side; touch x; git add x"
    )
    side, view = clones.view("work/side"), clones.capture("work", "work/side")
    clones.clone(f"--ref-format={theirs}", "git branch -q mine origin/old")
    clones.restore_exactly(view)
    assert clones.view("work/side") == side
    assert (
        clones.sh("git rev-parse --show-ref-format; git log --format=%s mine", "work") == f"{theirs}\nfirst\n"
    )
    clones.sh("git commit -qm next; git gc -q; git fsck", "work")


FORMS = {
    "split index": ("", ":", "git update-index --split-index", ""),
    "crlf attribute": ("", "echo '* text=auto eol=crlf' > .gitattributes", ":", ""),
    "crlf setting": ("-c core.autocrlf=true", ":", ":", ""),
    "sparse index": ("", ":", "git sparse-checkout set --sparse-index other", ""),
    "sparse target": ("", ":", ":", "--sparse"),
    "shallow": ("--depth=1", ":", ":", "--depth=2"),
    "partial": ("--filter=blob:none", "git config uploadpack.allowFilter true", ":", ""),
    "repacked": ("", "for n in $(seq 40); do echo $n > src/$n; done", "git gc -q", ""),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_checkout(clones, form):
    ours, extra, change, theirs = FORMS[form]
    clones.origin(extra=extra)
    clones.clone(ours, f"{WORK}; {change}")
    view = clones.capture()
    clones.sh(LATER)
    clones.clone(theirs)
    clones.restore_exactly(view)
    if form == "partial":
        assert clones.sh("git config remote.origin.promisor", "work") == "true\n"


@pytest.mark.parametrize(
    "own", ["git commit -qm own --allow-empty", "echo own >> kept; git add kept; git restore -s HEAD kept"]
)
def test_a_checkout_with_work_of_its_own_stays_until_it_is_forced(clones, own):
    clones.origin()
    clones.clone(then=WORK)
    view = clones.capture()
    clones.clone(then=own)
    look = "git rev-parse HEAD; git status -sb -uno; git branch; git diff --cached; cat edited"
    before = clones.sh(look, "work")
    assert "of its own" in clones.restore().conflicts[f"{clones.work}/.git/HEAD"]
    assert clones.sh(look, "work") == before
    aside = f"refs/agentstated/{clones.stored.id}/heads/feature"
    assert clones.sh(f"git log -1 --format=%s {aside}", "work") == "unpushed\n"
    assert not clones.restore(force=True).partial
    assert clones.view() == view
    assert before.split()[0] in clones.sh("git rev-list --all", "work")


def test_the_targets_other_work_survives(clones):
    clones.origin()
    clones.clone(then=f"git branch topic; git branch a/b; {WORK}")
    clones.capture()
    clones.sh(LATER)
    clones.clone(
        then="""git checkout -qb topic; git commit -qm theirs --allow-empty; git checkout -q main
        git branch a; git pack-refs --all; echo 1 >> staged; git stash -qm theirs
        echo mine >> kept; echo mine > new/mine"""
    )
    report = clones.restore()
    assert list(report.conflicts) == [f"{clones.work}/kept"]
    assert "commits of its own" in report.left[f"{clones.work}/.git/refs/heads/topic"]
    seen = clones.sh(
        "git log -1 --format=%s topic; tail -n1 kept; ls new; git stash list --format=%s", "work"
    )
    assert seen.startswith("theirs\nmine\nmine\nWIP on feature") and seen.endswith("On main: theirs\n")
    assert clones.sh("git branch --format='%(refname:short)'", "work").split() == [
        "a/b",
        "feature",
        "main",
        "topic",
    ]


def test_a_target_without_the_base_is_told_so(clones):
    clones.origin()
    clones.clone(then=WORK)
    clones.capture()
    base = clones.sh("git rev-parse --short=12 main", "work").strip()
    clones.sh(LATER)
    clones.clone("--depth=1")
    assert base in clones.restore().broken[str(clones.work)]
    assert (
        clones.sh("git log --all --format=%s; git status -s -uno; git fsck --no-dangling", "work")
        == "later\n"
    )
    shutil.rmtree(clones.work)
    assert f"differs from commit {base}" in clones.restore().broken[str(clones.work)]
    assert (clones.work / "untracked").exists()


def test_a_repository_without_a_remote_comes_back_from_its_own_objects(clones):
    clones.origin()
    clones.clone(then=f"git remote remove origin; {WORK}; git gc -q")
    view = clones.capture()
    shutil.rmtree(clones.work)
    clones.restore_exactly(view)


@pytest.mark.parametrize("target", ["", "--recurse-submodules"])
def test_a_submodule_comes_back_whether_or_not_the_clone_has_it(clones, target):
    clones.origin()
    clones.sh("cp -R origin lib; cd origin; git submodule -q add ../lib lib; git commit -qm lib")
    clones.clone("--recurse-submodules", f"{WORK}; cd lib; {WORK}")
    inner, view = clones.view("work/lib"), clones.capture("work", "work/lib")
    clones.clone(target)
    clones.restore_exactly(view)
    assert clones.view("work/lib") == inner


def test_lfs_content_that_the_clone_lacks_is_reported(clones):
    key = hashlib.sha256(b"big\n").hexdigest()
    pointer = f"printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:{key}\\nsize 4\\n'"
    clones.origin(extra=f"echo 'big filter=lfs' > .gitattributes; {pointer} > big")
    clones.clone(then=WORK)
    clones.capture()
    clones.sh("cd origin; git rm -q big; git commit -qm later")
    clones.clone()
    assert "LFS" in clones.restore().failed[f"{clones.work}/big"]
    held = f".git/lfs/objects/{key[:2]}/{key[2:4]}"
    clones.clone(then=f"mkdir -p {held}; echo big > {held}/{key}")
    assert not clones.restore().partial
    assert (clones.work / "big").read_text() == "big\n"


@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_settings_are_added_to_the_targets_and_none_that_runs_code_reaches_the_host(clones, mount):
    clones.origin()
    clones.clone(
        then=f"{WORK}; git branch -qu origin/main; git config alias.x '!evil'; git config user.name Agent"
    )
    view = clones.capture()
    clones.clone(then="git config http.extraheader own")
    clones.restore_exactly(view, mount=mount)
    settings = clones.sh("git config --local --list", "work")
    assert "http.extraheader=own" in settings
    assert ("evil" in settings, "Agent" in settings) == (mount == "volume",) * 2


def test_the_targets_uncommitted_changes_to_other_paths_stay_and_are_named(clones):
    clones.origin()
    clones.clone(then=WORK)
    clones.capture()
    clones.clone(then="echo '*.o' > .git/info/exclude; touch a.o; touch -d 2020-01-01 removed")
    assert clones.restore().left == {}
    clones.clone(then="echo mine >> kept; rm src/a; mkdir d; touch d/new")
    report = clones.restore()
    assert {os.path.relpath(path, clones.work) for path in report.left} == {"kept", "src/a", "d"}
    assert not report.partial and (clones.work / "kept").read_text().endswith("mine\n")


def test_what_a_later_commit_adds_to_a_folder_that_the_session_deleted_goes_too(clones):
    clones.origin()
    clones.clone(then=f"{WORK}; rm -r src")
    view = clones.capture()
    clones.sh("cd origin; mkdir src/deep; echo c | tee src/a src/deep/c; git add .; git commit -qm later")
    clones.clone()
    report = clones.restore()
    assert not report.partial and not (clones.work / "src").exists()
    assert clones.view().splitlines()[-5:] == view.splitlines()[-5:]
