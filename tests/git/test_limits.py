"""Repositories that are made to be expensive, each read in a process with capped memory and CPU time."""

import hashlib
import os
import resource
import struct
import traceback
import zlib
from pathlib import Path

import pytest

from agentstated.fs.local import LocalFilesystem
from agentstated.git.checkout import Checkout
from agentstated.git.history import History
from agentstated.git.reftable import write_table

MEMORY, SECONDS = 200 << 20, 20
ENTRY = struct.pack(">10I", 0, 0, 0, 0, 0, 0, 0o100644, 0, 0, 0) + bytes(20) + b"\x0f\xff"


def capped(top, question):
    """The answer, as text, to a question about the checkout."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
            resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
            os.write(writing, str(question(Checkout.at(LocalFilesystem.of_folder("/"), str(top)))).encode())
        except BaseException:
            os.write(writing, traceback.format_exc().encode()[-2000:])
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0
    return answer


@pytest.fixture
def top(tmp_path):
    (tmp_path / ".git/objects/pack").mkdir(parents=True)
    (tmp_path / ".git/HEAD").write_text("ref: refs/heads/main\n")
    return tmp_path


def add(top, kind, data):
    whole = b"%s %d\0%s" % (kind, len(data), data)
    key = hashlib.sha1(whole).hexdigest()
    (top / ".git/objects" / key[:2]).mkdir(exist_ok=True)
    (top / ".git/objects" / key[:2] / key[2:]).write_bytes(zlib.compress(whole, 1))
    return key


def tree(top, mode, names, key):
    return add(top, b"tree", b"".join(b"%s %s\0%s" % (mode, name, bytes.fromhex(key)) for name in names))


def commit(top, root):
    return add(top, b"commit", f"tree {root}\ncommitter A <a> 1 +0000\n\n".encode())


def write_index(top, version, entries):
    (top / ".git/index").write_bytes(
        b"DIRC" + struct.pack(">II", version, len(entries)) + b"".join(entries) + bytes(20)
    )


def test_patterns_with_many_wildcards_still_match(top):
    lines = [f"{'*a' * 30}{n}.x" for n in range(10)] + ["**/a*/" * 12 + "b"]
    (top / ".gitignore").write_text("\n".join(lines))
    paths = [f"{top}/{'a' * 250}{n}" for n in range(300)] + [f"{top}/{'a/' * 300}c"]
    paths += [f"{top}/{'a' * 250}7.x", f"{top}/{'a/' * 300}b"]
    assert (
        capped(top, lambda checkout: [p for p in paths if checkout.ignored(p, False)] == paths[-2:]) == "True"
    )


@pytest.mark.parametrize("text", ["[" * 4000, "[[:" * 1300, " " * 900_000 + "x", "*\n" * 600_000], ids=len)
def test_odd_or_oversized_rules_ignore_nothing(top, text):
    (top / ".gitignore").write_text(text if len(text) > 5000 else f"{text}\n" * 250)
    assert capped(top, lambda checkout: checkout.ignored(f"{top}/file", False)) == "False"


def test_an_index_whose_names_grow(top):
    write_index(top, 4, [ENTRY + b"\0a\0"] * 100_000)
    assert "over 4,096 bytes" in capped(top, lambda checkout: checkout.unsupported)


def test_an_index_of_long_folder_names(top):
    first = ENTRY + b"\0" + b"d" * 4000 + b"000000/f\0"
    write_index(top, 4, [first] + [ENTRY + b"\x08%06d/f\0" % n for n in range(100_000)])
    assert "too large" in capped(top, lambda checkout: checkout.unsupported)


def test_an_index_of_200_000_files_fits(top):
    write_index(top, 4, [ENTRY + b"%c%04d/%020d\0" % (25 if n else 0, n // 50, n) for n in range(200_000)])
    assert capped(top, lambda checkout: checkout.tracks(f"{top}/3999/{199_999:020}")) == "True"


def test_a_tree_with_a_huge_name_or_one_that_leads_outside(top):
    inner = tree(top, b"100644", (b"%d" % n for n in range(20_000)), add(top, b"blob", b""))
    heads = [commit(top, tree(top, b"40000", [name], inner)) for name in (b"n" * (1 << 20), b"..", b".GIT")]
    assert capped(top, lambda checkout: [checkout.snapshot(head) for head in heads]) == "[None, None, None]"


def test_a_few_trees_that_stand_for_a_billion_files(top):
    key = tree(top, b"100644", [b"file"], add(top, b"blob", b""))
    for _ in range(3):
        key = tree(top, b"40000", (b"%d" % n for n in range(1000)), key)
    head = commit(top, key)

    def count(checkout):
        return sum(1 for _ in History(checkout.objects).changes("", head))

    assert "the history is too large" in capped(top, count)


@pytest.mark.parametrize(
    ("delta", "base", "error"),
    [
        (b"\0\x80\x80\x80\x80\x40" + b"\x80" * 100_000, 1, "is over"),
        (b"\0\x80\x80\x04" + b"\x80" * 100_000, 1, "damaged"),
        (b"\0\0", 2, "too large"),
    ],
    ids=["huge", "lying", "circular"],
)
def test_a_delta_that_would_not_end(top, delta, base, error):
    keys = [bytes(19) + bytes([n]) for n in (1, 2)]
    blob = b"\x30" + zlib.compress(bytes(1 << 16))
    pack = b"PACK" + bytes(8) + blob + b"\x70" + keys[base - 1] + zlib.compress(delta)
    listing = (
        struct.pack(">256I", *[2] * 256) + b"".join(keys) + bytes(8) + struct.pack(">II", 12, 12 + len(blob))
    )
    (top / ".git/objects/pack/p.pack").write_bytes(pack)
    (top / ".git/objects/pack/p.idx").write_bytes(b"\xfftOc\0\0\0\2" + listing)
    assert error in capped(top, lambda checkout: checkout.objects.read(keys[1].hex()))


def test_an_object_that_inflates_without_end(top):
    stream = zlib.compressobj(1)
    block = stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH)
    (top / ".git/objects/00").mkdir()
    (top / ".git/objects/00" / ("0" * 38)).write_bytes(block + block[2:] * 1000)
    assert "is over" in capped(top, lambda checkout: checkout.objects.read("0" * 40))


def test_refs_without_end(top):
    (top / ".git/packed-refs").write_bytes(b"\n" * (30 << 20))
    assert "too large" in capped(top, lambda checkout: checkout.unsupported)
    (top / ".git/config").write_text(
        "[core]\nrepositoryformatversion = 1\n[extensions]\nrefstorage = reftable\n"
    )
    _, table = write_table({f"refs/heads/{n}": "1" * 40 for n in range(1000)}, {}, 1, 20)
    (top / ".git/reftable").mkdir()
    (top / ".git/reftable/t").write_bytes(table)
    (top / ".git/reftable/tables.list").write_text("t\n" * 30_000)
    assert "too large" in capped(top, lambda checkout: checkout.unsupported)


@pytest.mark.parametrize(
    "text", ['[a]\nb = "' + "x" * 900_000, "[a]\nb = " + "\\\n" * 400_000, " " * 900_000 + "?"], ids=len
)
def test_a_long_config(top, text):
    (top / ".git/config").write_text(text)
    assert capped(top, lambda checkout: checkout.unsupported) in (
        "None",
        "the repository's config is damaged",
    )
