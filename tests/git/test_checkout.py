import os
import time
import zlib
from pathlib import Path

import pytest

from agentstated.git.history import History


def copies_of(checkout):
    packs = Path(checkout.common, "objects/pack").iterdir()
    return {path: data for pack in packs for path, data in checkout.loose_copies(str(pack)).items()}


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
def test_each_form_of_repository_reads_as_git_reads_it(sh, find, fs, tmp_path, form):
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
    paths = [path for path in top.rglob("*") if ".git" not in path.parts and not path.is_dir()]
    differing = {path.name for path in paths if not snapshot.holds(str(path), fs.stat(str(path)))}
    assert differing == {"g2", "g4", "new"}
    assert snapshot.original(f"{top}/d/e/f2").decode() == sh("seq 992")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("git config core.repositoryformatversion 2", "format version"),
        ("git config core.repositoryformatversion 1; git config extensions.future on", "future"),
        ("echo '[core' >> .git/config", "config is damaged"),
        ("truncate -s -30 .git/index", "index is damaged"),
        ("printf 'DIRC\\0\\0\\0\\11' | dd of=.git/index conv=notrunc", "version 9"),
    ],
)
def test_an_unknown_form_is_named_and_not_guessed_at(sh, find, change, reason):
    head = sh(f"cd repo; git rev-parse HEAD; {change}").strip()
    checkout = find("repo")
    assert reason in checkout.unsupported
    assert (checkout.base_commit(time.time_ns()), checkout.snapshot(head)) == ("", None)


def test_the_base_is_the_newest_commit_that_a_remote_has(sh, find):
    sh("cd origin; for n in 2 3; do git commit -qm $n --allow-empty; done")
    sh("cd repo; git fetch -q; git commit -qm own --allow-empty; git merge -q --no-edit origin/main~")
    assert find("repo").base_commit(0) == sh("cd repo; git rev-parse origin/main~").strip()
    sh("cd repo; git checkout -q --orphan unrelated; git commit -qm root")
    assert find("repo").base_commit(time.time_ns()) == ""
    sh("cd origin; GIT_COMMITTER_DATE='@4000000000 +0000' git commit -qm future --allow-empty")
    assert find("origin").base_commit(time.time_ns()) == sh("cd origin; git rev-parse HEAD~").strip()
    assert find("origin").base_commit(1) == ""


def test_a_tag_on_no_branch_costs_only_its_own_objects(sh, find, tmp_path):
    sh(
        """cd origin; for n in $(seq 9); do echo $n >> a; git commit -qam $n; done
        git checkout -q --detach; echo tagged > b; git add b; git commit -qm tagged; git tag -am v1 v1
        git checkout -q main; cd ..; git clone -q --no-local origin tagged
        git clone -q --no-local --no-tags origin bare"""
    )
    checkout = find("tagged")
    packs = [str(path) for path in (tmp_path / "tagged/.git/objects/pack").iterdir()]
    copies = copies_of(checkout)
    assert not any(map(checkout.needs, packs))
    assert sorted(zlib.decompress(data).split()[0] for data in copies.values()) == [
        b"blob",
        b"commit",
        b"tag",
        b"tree",
    ]
    for path, data in copies.items():
        copy = Path(path.replace("/tagged/", "/bare/"))
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(data)
    assert sh("cd bare; git fsck >&2; git show $(git -C ../tagged rev-parse v1):b") == "tagged\n"


def test_what_another_work_tree_has_staged_is_unpushed(sh, find, tmp_path):
    sh("cd repo; git worktree add -q --detach ../side; cd ../side; echo new > b; git add b; git gc -q")
    checkout = find("repo")
    assert checkout.worktrees() == [f"{tmp_path}/side"]
    assert [zlib.decompress(data) for data in copies_of(checkout).values()] == [b"blob 4\0new\n"]


def test_the_users_own_ignore_rules_apply(sh, find, tmp_path):
    sh("git config --global core.excludesFile '~/rules'; echo '*.swp' > ~/rules")
    checkout = find("repo", home=os.environ["HOME"])
    assert checkout.ignored(f"{tmp_path}/repo/a.swp", False)
    assert checkout.depends_on(f"{os.environ['HOME']}/rules")
    assert not checkout.depends_on(f"{tmp_path}/repo/.git/objects/ab/cd")


def test_of_very_many_tags_only_the_new_ones_are_traced(sh, find):
    sh(
        """cd origin; old() { printf 'tag v%s\\nfrom main^0\\ntagger A <a> 1 +0000\\ndata 0\\n' $1; }
        for n in $(seq 300); do old $n; done | git fast-import --quiet
        git clone -q --no-local . ../tagged; cd ../tagged; git tag -am own own; git gc -q"""
    )
    (path,) = copies_of(find("tagged"))
    assert path.replace("/", "").endswith(sh("cd tagged; git rev-parse own").strip())


def test_staged_paths_are_found_among_committed_folders(sh, find):
    sh("cd repo; mkdir -p a1/b/c a1/d e; touch a1/b/c/f a1/b/f a1/d/f e/f; git add .; git commit -qm two")
    assert find("repo").staged() == set()
    sh("cd repo; echo 1 > a1/b/f; touch new; git add a1; git add -N new")
    assert find("repo").staged() == {"a1/b/f", "new"}
    sh("cd repo; git reset -q --soft HEAD~; git write-tree")
    assert find("repo").staged() == {"a1/b/c/f", "a1/b/f", "a1/d/f", "e/f", "new"}
