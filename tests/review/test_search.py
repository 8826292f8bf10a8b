import random
import shutil
import sqlite3
from contextlib import closing

import pytest
import zstandard

from agentstated.review.catalog import forget
from agentstated.review.indexes import search_files, search_text
from tests.review.shelf import said


def indexed(shelf):
    rows = ask(shelf, "SELECT id, packed FROM digests")
    return [(id, zstandard.decompress(packed).decode()) for id, packed in rows]


def grep(shelf, *args):
    output = shelf("grep", *args)
    assert output.code == (0 if output.out else 1), output.err
    return output.out.split("\n")[:-1]


def ask(shelf, query):
    with closing(sqlite3.connect(shelf.caches()[-1])) as database:
        return database.execute(query).fetchall()


@pytest.mark.parametrize("encrypted", [False, True])
def test_patterns_are_literal_substrings(shelf, encrypted):
    lines = ['a "b" OR c*', "NEAR(x y) 100%_", "Ünïcode 日本語", "[a-z]+ -rf", "unbreakable"]
    codec = shelf.key() if encrypted else None
    shelf.closed("s", "", files={"work/f": "\n".join(lines).encode()}, codec=codec)
    for pattern in [
        '"b" OR',
        "c*",
        "NEAR(",
        "%_",
        "日本",
        "Ünï",
        "[a-z]+",
        "-rf",
        "break",
        "a",
        "BREAK",
        "a.b",
    ]:
        wanted = [f"s:/app/f:{n}:{line}" for n, line in enumerate(lines, 1) if pattern in line]
        assert grep(shelf, "--", pattern) == wanted
    assert grep(shelf, "-il", "üNÏCODE") == grep(shelf, "-il", "BREAK") == ["s:/app/f"]


@pytest.mark.parametrize("pattern", ["", "a\nb", "x" * 1001, "\udcff"])
def test_a_pattern_that_cannot_match_a_line_is_refused(shelf, pattern):
    assert shelf("grep", pattern).code == 2


def test_transcripts_are_searched_by_what_they_say(shelf):
    author = shelf.author("s")
    author.commit(
        {author.transcript: said("first") + said('one\nsay "héllo"\nthree') + '{"torn héllo'.encode()}
    )
    found = [(match["line"], match["text"]) for match in shelf.json("grep", "héllo")]
    assert found == [(2, 'say "héllo"'), (3, '{"torn héllo')]
    assert grep(shelf, '"role"') == []


def test_filters_narrow_the_search(shelf):
    shelf.closed("one", "needle", "api", files={"config/CLAUDE.md": b"needle"}, tags={"run": "1"})
    shelf.closed("two", "needle", "web")

    def sessions(*flags):
        return [match["session"] for match in shelf.json("grep", "needle", *flags)]

    assert sorted(sessions()) == ["one", "one", "two"]
    assert sessions("--workspace", "web") == sessions("--session", "tw") == ["two"]
    assert sessions("--tag", "run=1", "--kind", "memory") == ["one"]
    assert len(sessions("--limit", 2)) == 2
    assert grep(shelf, "needle", "--until", "1d") == []


def test_other_branches_are_searched_and_named(shelf):
    shelf.closed("s", "ours")
    shelf.closed("s", "theirs", "stranger")
    (match,) = shelf.json("grep", "theirs")
    assert b"theirs" in shelf("cat", "s", match["path"], "--branch", match["branch"]).data


def test_an_append_fetches_and_indexes_only_its_own_bytes(shelf):
    rng, author = random.Random(1), shelf.author("s")
    author.commit({author.transcript: b"".join(said(rng.randbytes(200).hex()) for _ in range(500))})
    author.commit(append={author.transcript: said("early")}).compact()
    assert grep(shelf, "needle") == []
    before = indexed(shelf)
    author.commit(append={author.transcript: said("a needle")})
    assert [match["line"] for match in shelf.json("grep", "needle")] == [502]
    assert sum(size for _, size in shelf.reads) < 20_000
    assert indexed(shelf) == [*before, (len(before) + 1, "a needle")]


def test_the_index_agrees_with_the_files_after_any_changes(shelf, monkeypatch):
    monkeypatch.setattr(search_text, "PART", 8)
    rng, author, data = random.Random(2), shelf.author("s").commit({"work/f": b""}), b""
    for _ in range(40):
        more = "".join(rng.choices(["ab", "c", "abc", "\n"], k=rng.randrange(1, 12))).encode()
        if rng.random() < 0.8:
            data += more
            author.commit(append={"work/f": more})
        else:
            data = data[: rng.randrange(len(data) + 1)] + more
            author.commit({"work/f": data})
        if rng.random() < 0.2:
            author.compact()
        lines = enumerate(data.decode().split("\n"), 1)
        assert grep(shelf, "bca") == [f"s:/app/f:{n}:{line}" for n, line in lines if "bca" in line]
    author.commit(removed=["work/f"])
    assert grep(shelf, "a") == indexed(shelf) == []


def test_identical_text_is_indexed_once_and_a_warm_search_fetches_nothing(shelf):
    rules = "Always run the tests. " * 200
    for id in "abc":
        transcript = said(f"session {id}") + said(rules)
        shelf.closed(id, files={"config/CLAUDE.md": b"Be brief.", f"project/{id}.jsonl": transcript})
    assert len(grep(shelf, "brief")) == len(grep(shelf, "run the tests")) == 3
    assert not shelf.reads
    assert len(indexed(shelf)) == 3 + 2


def test_large_and_binary_files_are_reported_and_scanned_on_request(shelf, monkeypatch):
    monkeypatch.setattr(search_files, "MAX_FILE", 100)
    shelf.closed("s", files={"work/big": b"x" * 500 + b"needle" + b"y" * 500, "work/bin": b"\0needle"})
    for _ in range(2):
        output = shelf("grep", "needle")
        assert output.code == 1 and "1 binary, 1 large" in output.err
    assert [len(match["text"]) for match in shelf.json("grep", "needle", "--everything")] == [252, 7]


def test_a_match_across_the_cut_in_an_endless_line_is_found(monkeypatch):
    monkeypatch.setattr(search_text, "_MAX_LINE", 10_000)
    parts = search_text.parts([b"x" * 10_000 + b"nee", b"dle"], None)
    assert ["needle" in part.text for part in parts] == [False, True]


def test_encrypted_text_never_reaches_the_disk(shelf):
    codec = shelf.key()
    shelf.closed("secret", "merger with Initech", codec=codec)
    mixed = shelf.closed("mixed", "", files={"work/f": b"Initech again"}, codec=codec)
    shelf.author("mixed", state=mixed.writer.state).commit(close=True)
    assert len(grep(shelf, "Initech")) == 2
    assert b"Initech" not in shelf.cached_bytes() and ask(shelf, "SELECT * FROM digests") == []
    shelf.lose_key()
    output = shelf("grep", "Initech")
    assert output.code == 3 and output.err.count("was not searched") == 2


def test_a_damaged_session_is_reported_and_the_rest_are_searched(shelf):
    shelf.closed("good", "needle")
    shelf.closed("bad", "needle")
    path = shelf.objects("bad")[0]
    path.write_bytes(b"XXXX" + path.read_bytes()[4:])
    output = shelf("grep", "-l", "needle")
    assert output.code == 3 and output.out.startswith("good:") and "bad was not searched" in output.err


@pytest.mark.parametrize("by_rm", [True, False])
def test_a_removed_session_leaves_no_trace(shelf, by_rm):
    shelf.closed("doomed", "日本語 Initech " * 50)
    shelf.closed("kept", "needle")
    assert grep(shelf, "Initech")
    shutil.rmtree(shelf.root / "sessions/doomed")
    if by_rm:
        forget(shelf.settings, ["doomed"])
        assert b"doomed" not in shelf.cached_bytes()
    else:
        assert grep(shelf, "Initech") == []
    assert b"Initech" not in shelf.cached_bytes() and "本語".encode() not in shelf.cached_bytes()
    assert grep(shelf, "needle")


def test_a_corrupt_index_is_rebuilt(shelf):
    shelf.closed("s", "needle")
    assert grep(shelf, "needle")
    index = shelf.caches()[-1]
    index.write_bytes(index.read_bytes()[:8192] + b"\xa5" * (index.stat().st_size - 8192))
    assert grep(shelf, "needle")
    assert {path.stat().st_mode & 0o777 for path in shelf.caches()} == {0o600}
