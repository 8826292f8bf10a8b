import random
import sys

import pytest

from agentstated.archive.records import Entry, Skip

DATA = b"\x1b[2J\xff caf\xc3\xa9\n"


@pytest.mark.parametrize("path", ["/app/d/50%\udcff", "d/50%\udcff", "./x/../d/50%\udcff", "work/d/50%25%FF"])
def test_a_pipe_gets_the_exact_bytes_by_any_form_of_the_path(shelf, path):
    shelf.closed("s", files={"work/d/50%25%FF": DATA})
    assert shelf("cat", "s", path).data == DATA


def test_a_terminal_gets_no_escapes(shelf, monkeypatch):
    shelf.closed("s", files={"work/f": DATA})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert shelf("cat", "s", "f").out == "\\x1b[2J\\xff café\n"


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("no", 4, "no file"),
        (".env", 4, "secret"),
        ("old", 4, "deleted"),
        ("d", 2, "folder"),
        ("l", 2, "to d"),
    ],
)
def test_what_cannot_be_printed_is_explained(shelf, path, code, words):
    files = {
        "work/d": Entry("artifact", 0o755, 0, "dir"),
        "work/l": Entry("artifact", 0, 0, "link", target="d"),
    }
    shelf.author("s").commit(files, deleted=["work/old"], skipped={"work/.env": Skip("secret")})
    output = shelf("cat", "s", path)
    assert (output.code, output.data) == (code, b"") and words in output.err


def test_a_small_file_is_fetched_without_its_large_neighbour_and_damage_is_never_printed(shelf):
    big = random.Random(1).randbytes(12 << 20)
    shelf.closed("s", files={"work/big": big, "work/small": b"small"})
    assert shelf("cat", "s", "small").data == b"small"
    assert sum(size for _, size in shelf.reads) < len(big) / 2
    pack = max(shelf.objects("s"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 1
    pack.write_bytes(data)
    output = shelf("cat", "s", "big")
    assert output.code == 7 and big.startswith(output.data) and output.data != big
