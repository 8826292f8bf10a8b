import hashlib
import itertools
import os

import pytest

CONTENTS = {"lf": b"a\nb\n", "crlf": b"a\r\nb\r\n", "mixed": b"a\r\nb\n", "cr": b"a\rb\n", "binary": b"\0\n"}
ATTRIBUTES = [
    "",
    "text",
    "-text",
    "text=auto",
    "eol=crlf",
    "text eol=lf",
    "text=auto eol=crlf",
    "binary",
    "crlf=input",
    "windows",
]


def snapshot_of(checkout):
    return checkout.snapshot(checkout.head())


@pytest.mark.parametrize(
    "setting", ["core.autocrlf=false", "core.autocrlf=true", "core.autocrlf=input", "core.eol=crlf"]
)
def test_line_endings_are_those_that_git_writes(sh, find, fs, tmp_path, setting):
    names = [f"d{n}/{name}" for n, name in itertools.product(range(len(ATTRIBUTES)), CONTENTS)]
    for name in names:
        (tmp_path / "origin" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "origin" / name).write_bytes(CONTENTS[name.partition("/")[2]])
    sh("cd origin; git add .; echo '[attr]windows text eol=crlf' > .gitattributes")
    for n, attributes in enumerate(ATTRIBUTES):
        (tmp_path / f"origin/d{n}/.gitattributes").write_text(f"[a-z]* {attributes}\n")
    sh("cd origin; git add .gitattributes */.gitattributes; git commit -qm more")
    sh(f"cd origin; git clone -q -c {setting} . ../new")
    snapshot = snapshot_of(find("new"))
    for path in (tmp_path / "new" / name for name in names):
        written = path.read_bytes()
        assert snapshot.original(str(path)) == written, path
        for other in set(CONTENTS.values()) - {written}:
            path.write_bytes(other)
            assert not snapshot.holds(str(path), fs.stat(str(path))), (path, other)
        path.write_bytes(written)
        assert snapshot.holds(str(path), fs.stat(str(path))) or path.name == "mixed", path


def test_only_an_untouched_file_is_taken_on_the_indexs_word(sh, find, fs, tmp_path):
    sh("cd repo; touch -d tomorrow .git/index")
    path, snapshot = str(tmp_path / "repo/a"), snapshot_of(find("repo"))
    before = fs.stat(path)
    assert snapshot.holds_unread(path, before) is True
    assert snapshot.holds_unread(path, before._replace(ctime_ns=0, inode=0)) is None
    sh("cd repo; printf X | dd of=a conv=notrunc")
    os.utime(path, ns=(before.mtime_ns, before.mtime_ns))
    assert not snapshot.holds(path, fs.stat(path))


def test_a_filter_that_takes_a_program_gives_no_evidence(sh, find, fs, tmp_path):
    sh("cd repo; echo 'a filter=crypt' > .gitattributes; git add .; git commit -qm filter")
    path, snapshot = str(tmp_path / "repo/a"), snapshot_of(find("repo"))
    assert (snapshot.holds(path, fs.stat(path)), snapshot.original(path)) == (False, None)


def test_lfs_files_are_compared_with_their_pointers(sh, find, fs, tmp_path):
    repo, objects = tmp_path / "repo", {}
    for name in ("pushed", "unpushed"):
        key = hashlib.sha256(name.encode()).hexdigest()
        (repo / name).write_text(
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{key}\nsize {len(name)}\n"
        )
        objects[name] = repo / f".git/lfs/objects/{key[:2]}/{key[2:4]}/{key}"
        objects[name].parent.mkdir(parents=True)
        objects[name].write_text(name)
        sh(f"cd repo; echo '*pushed filter=lfs' > .gitattributes; git add .; git commit -qm {name}")
    sh("cd repo; git update-ref refs/remotes/origin/main HEAD~")
    checkout, path = find("repo"), repo / "pushed"
    assert [name for name, held in objects.items() if checkout.needs(str(held))] == ["unpushed"]
    snapshot = snapshot_of(checkout)
    assert snapshot.original(str(path)) == b"pushed"
    for content, held in (("pushed", True), ("edited", False)):
        path.write_text(content)
        assert snapshot.holds(str(path), fs.stat(str(path))) is held


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_what_a_sparse_checkout_leaves_out_is_not_listed(sh, find, tmp_path, index):
    sh(
        f"""cd repo; mkdir -p in/a in/b out/deep; touch in/a/x in/b/x out/deep/x; git add .
        git commit -qm more; git sparse-checkout set {index} in/a"""
    )
    snapshot, top = snapshot_of(find("repo")), f"{tmp_path}/repo"
    assert (set(snapshot.listing(top)), set(snapshot.listing(f"{top}/in"))) == ({"a", "in"}, {"a"})
    assert snapshot.listing(f"{top}/out/deep") is None


def test_objects_are_found_through_alternates_and_after_a_repack(sh, find, tmp_path):
    sh("git clone -q --shared origin borrowing; cd repo; seq 5 > b; git add b; git commit -qm two")
    assert snapshot_of(find("borrowing")).original(f"{tmp_path}/borrowing/a").startswith(b"1\n2\n")
    snapshot = snapshot_of(find("repo"))
    sh("cd repo; git gc -q")
    assert snapshot.original(f"{tmp_path}/repo/b") == b"1\n2\n3\n4\n5\n"
