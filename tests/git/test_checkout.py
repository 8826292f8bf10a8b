import subprocess

import pytest

from agentstated.fs.local import LocalFilesystem
from agentstated.git.checkout import Checkout
from agentstated.git.history import History


@pytest.fixture
def sh(require, tmp_path):
    require("git")

    def sh(script):
        identity = "git config --global user.name A; git config --global user.email a@example.com"
        command = ["sh", "-ec", f"{identity}; {script}"]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    sh("git init -qb main origin; cd origin; seq 999 > a; git add a; git commit -qm one; git gc -q")
    sh("git clone -q --no-local origin repo")
    return sh


@pytest.fixture
def find(tmp_path):
    with LocalFilesystem.of_folder("/") as fs:
        yield lambda name: Checkout.find(fs, str(tmp_path / name))


def test_a_checkout_is_found_from_below_and_through_a_worktree(sh, find, tmp_path):
    head = sh("cd repo; mkdir sub; git worktree add -q ../linked; git pack-refs --all; git rev-parse HEAD")
    plain, linked = find("repo/sub"), find("linked")
    repo = str(tmp_path / "repo")
    assert (plain.top, plain.main, plain.folders) == (repo, repo, (f"{repo}/.git",))
    assert (linked.main, linked.folders) == (repo, (f"{repo}/.git/worktrees/linked", f"{repo}/.git"))
    assert plain.head() == linked.head() == head.strip()


def test_a_pointer_to_something_else_is_no_repository(sh, find):
    sh("mkdir plain other; echo 'gitdir: ../other' > plain/.git; echo ../../other > repo/.git/commondir")
    assert find("plain") is None and find("repo") is None


def test_only_packs_with_unpushed_objects_are_needed(sh, find, tmp_path):
    packs = tmp_path / "repo/.git/objects/pack"
    pushed = set(packs.iterdir())
    sh("cd repo; for n in 1 2 3; do echo $n >> a; git commit -qam $n; done; git repack -qd")
    local = set(packs.iterdir()) - pushed

    def needed():
        checkout = find("repo")
        return {path for path in packs.iterdir() if checkout.needs(str(path))}

    assert needed() == local != set()
    sh("cd repo; git update-ref refs/remotes/origin/main HEAD")
    assert needed() == set()
    sh("cd repo; git remote remove origin")
    assert needed() == pushed | local
    assert find("repo").needs(f"{tmp_path}/repo/.git/index")
    assert not find("repo").needs(f"{tmp_path}/repo/.git/index.lock")


def test_objects_are_read_through_deltas(sh, find):
    sh("cd repo; for n in $(seq 20); do seq $n > file$n; git add .; git commit -qm $n; done; git gc -q")
    objects = find("repo").objects
    for commit in sh("cd repo; git rev-list HEAD").split():
        rows = [line.split() for line in sh(f"cd repo; git ls-tree -r {commit}").splitlines()]
        files = {path: new for path, _, new in History(objects).changes("", commit)}
        assert files == {name: (int(mode, 8), key) for mode, _, key, name in rows}


def test_a_damaged_repository_errs_towards_capturing(sh, find, tmp_path):
    sh("cd repo; echo '*' > .gitignore; echo junk > .git/index")
    checkout = find("repo")
    assert not checkout.ignored(f"{tmp_path}/repo/a", False)
    assert all(checkout.needs(str(path)) for path in (tmp_path / "repo/.git/objects/pack").iterdir())


def test_ignoring_agrees_with_git(sh, find, tmp_path):
    sh(
        r"""cd repo; mkdir -p build/deep out sub/out
        printf '*.log\n!keep.log\nbuild/\n/out\n!\n[\n' > .gitignore
        printf '!b.log\nlocal\n' > sub/.gitignore; echo secret >> .git/info/exclude
        touch a.log keep.log secret local build/x build/keep.log build/deep/t out/x
        touch sub/out/x sub/b.log sub/local
        git add -f build/deep/t"""
    )
    checkout, repo = find("repo"), tmp_path / "repo"
    files = [path for path in repo.rglob("*") if path.is_file()]
    ours = {str(path.relative_to(repo)) for path in files if checkout.ignored(str(path), False)}
    assert ours == set(sh("cd repo; git ls-files -oi --exclude-standard").split())
    assert checkout.ignored(f"{repo}/out", True) and not checkout.ignored(f"{repo}/build", True)
    sh("cd repo; rm .gitignore")
    checkout.forget()
    assert not checkout.ignored(f"{repo}/a.log", False)


def test_tracked_files_that_are_gone(sh, find, tmp_path):
    sh("cd repo; mkdir d; touch d/b c; git add .; rm -r d a")
    assert sorted(find("repo").missing()) == [f"{tmp_path}/repo/a", f"{tmp_path}/repo/d/b"]


FORMS = {
    "plain": ("", ""),
    "sha256": ("--object-format=sha256", ""),
    "reftable": ("--ref-format=reftable", "git pack-refs"),
    "reftable-sha256": ("--ref-format=reftable --object-format=sha256", ""),
    "index-4": ("", "git update-index --index-version 4"),
    "split-index": ("", "git -c splitIndex.maxPercentChange=100 update-index --split-index"),
    "ref-deltas": ("", "git -c repack.useDeltaBaseOffset=false repack -qadf"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_repository_reads_as_git_reads_it(sh, find, tmp_path, form):
    options, change = FORMS[form]
    sh(
        f"""git init -q {options} r; cd r; git config splitIndex.maxPercentChange 100
        mkdir -p d/e; for n in 1 2 3 4; do seq 99$n > d/e/f$n; seq $n > g$n; done; ln -s g1 link
        git add .; git commit -qm one; git tag -am tag v1; git branch other; {change or ":"}
        echo more >> g2; git rm -q g3; touch new; git add .; echo edit >> g4; git branch -qD other"""
    )
    checkout, top = find("r"), tmp_path / "r"
    assert checkout.unsupported is None
    staged = [line.split() for line in sh("cd r; git ls-files -s").splitlines()]
    assert {(path, entry.id) for path, entry in checkout.index} == {(row[3], row[1]) for row in staged}
    refs = dict(line.split()[::-1] for line in sh("cd r; git show-ref --head").splitlines())
    assert {name: checkout.refs.resolve(name) for name in checkout.refs.values()} == refs
    assert [entry.message for entry in checkout.refs.logs()["HEAD"]] == [b"commit (initial): one"]
    snapshot = checkout.snapshot(checkout.head())
    assert set(snapshot.listing(str(top))) == {"d", "g1", "g2", "g3", "g4", "link"}
    with LocalFilesystem.of_folder("/") as fs:
        paths = [path for path in top.rglob("*") if ".git" not in path.parts and not path.is_dir()]
        differing = {path.name for path in paths if not snapshot.holds(str(path), fs.stat(str(path)))}
    assert differing == {"g2", "g4", "new"}
    assert snapshot.original(f"{top}/d/e/f2").decode() == sh("seq 992")
