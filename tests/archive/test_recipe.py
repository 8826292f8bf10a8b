"""The recipe in docs/format.md, run as it is printed."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.layout import escape, unescape
from agentstated.archive.records import Changes, Entry
from agentstated.stores.folder import FolderStore
from tests.archive.scenes import KEY, FileWriter, edited, keyed, prune, worked

DOC = Path(__file__).parents[2] / "docs/format.md"
ODD = [" two  spaces ", "new\nline\n", os.fsdecode(b"latin-\xe9"), "100%41 \\n \\c $(x) *", "-rf/é/'\""]


@pytest.fixture
def recover(tmp_path, require):
    for tool in ("bash", "jq", "zstd", "b3sum", "age"):
        require(tool)
    (script,) = re.findall(r"```bash\n(.*?)```", DOC.read_text(), re.DOTALL)
    (tmp_path / "recover.sh").write_text(script)
    (tmp_path / "key").write_text(f"{KEY}\n")

    def recover(*head, key=""):
        command = ["bash", "recover.sh", "store/sessions/s", "out", *head]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"KEY": key}, capture_output=True)
        out = tmp_path / "out"
        files = (path for path in out.rglob("*") if path.is_file() and not path.is_symlink())
        return done, {escape(str(path.relative_to(out))): path.read_bytes() for path in files}

    return recover


def test_odd_names_links_and_large_files(recover, tmp_path):
    author = FileWriter(Archive(FolderStore(tmp_path / "store"), Codec()))
    author.write({f"work/{escape(name)}": os.fsencode(name) for name in ODD})
    others = {
        "work/link": Entry("artifact", 0o777, 0, "link", target=escape(ODD[1])),
        "work/folder": Entry("artifact", 0o755, 0, "dir"),
    }
    author.writer.commit(Changes(files=others))
    author.write({"work/big": random.Random(0).randbytes(1_300_000), "work/empty": b""})
    done, files = recover()
    assert (done.returncode, done.stderr) == (0, b"")
    assert files == author.files
    assert os.readlink(tmp_path / "out/work/link") == unescape(others["work/link"].target)
    assert (tmp_path / "out/work/folder").is_dir()
    assert (tmp_path / "out/work/big").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("encrypted", "thinned"), [(False, False), (False, True), (True, True)])
def test_a_compacted_session_of_several_writers(recover, tmp_path, encrypted, thinned):
    archive = Archive(FolderStore(tmp_path / "store"), keyed(KEY) if encrypted else Codec())
    odd = {f"work/{escape(name)}": b"odd" for name in ODD[:4]}
    author = FileWriter(archive, base=worked(archive)).say(b"five\n", {"work/a": b"dropped", **odd})
    author.say(b"six\n", {"work/a": b"kept"}, close=True)
    if thinned:
        assert prune(archive, thin_after=0).actions
    done, files = recover(key="key" * encrypted)
    assert (done.returncode, done.stderr) == (0, b"")
    assert files == author.files


def test_it_asks_which_branch_and_refuses_damage(recover, tmp_path):
    archive = Archive(FolderStore(tmp_path / "store"), Codec())
    base = FileWriter(archive).say(b"base\n", close=True)
    one, two = (FileWriter(archive, base=base).say(line) for line in (b"one\n", b"two\n"))
    done, files = recover()
    assert done.returncode and not files
    assert {one.writer.state.digest, two.writer.state.digest} <= set(done.stderr.decode().split())
    assert recover(one.writer.state.digest)[1] == one.files
    path = tmp_path / "store/sessions/s" / two.point.name
    path.write_bytes(path.read_bytes().replace(b"two\n", b"TWO\n"))
    done, files = recover(two.writer.state.digest)
    assert done.returncode and files == one.files


def test_a_reader_that_knows_no_bases_or_originals_gets_the_same_files(recover, tmp_path):
    author = edited(Archive(FolderStore(tmp_path / "store"), Codec()))
    done, files = recover()
    assert (done.returncode, done.stderr) == (0, b"")
    assert files == {**author.files, "work/b": b"head new tail"}
