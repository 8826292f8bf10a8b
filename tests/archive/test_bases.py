"""Originals, bases and lagging paths, through snapshots and pruning."""

import random

import pytest
from msgspec.structs import replace

from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.records import Changes
from tests.archive.scenes import (
    BASE,
    KEY,
    TRANSCRIPT,
    FileWriter,
    edited,
    entry,
    keyed,
    memory,
    prune,
    public,
    read,
    verify,
)


def originals(archive):
    session = archive.session("s")
    state = session.state(session.branch().head)
    assert state.bases == {"work": BASE}
    return {
        path: None if state.thinned(found) else b"".join(session.read(state, found.pieces))
        for path, found in state.originals.items()
    }


@pytest.mark.parametrize("writing", [Codec(), keyed(KEY), public(KEY)], ids=["plain", "keyed", "public"])
def test_originals_outlive_snapshots_and_thinning_and_go_with_the_files(writing):
    author = edited(archive := memory(writing))
    archive = Archive(archive.store, keyed(KEY) if writing.recipients else writing)
    kept = {"work/b": b"head old tail", "work/gone": b"was here"}
    assert originals(archive) == kept
    archive.store.wait(30)
    assert [action.action for action in prune(archive).actions] == ["thin"]
    assert (originals(archive), verify(archive).problems) == (kept, {})
    assert archive.session("s").continues(author.writer.state)
    assert author.writer.state.holders() <= {key.removeprefix("sessions/s/") for key in archive.store.data}
    assert read(archive)["work/b"] == b"head new tail"
    prune(archive, files_max_age=1)
    assert (originals(archive), verify(archive).problems) == (dict.fromkeys(kept), {})


def test_verify_reads_an_original():
    author = FileWriter(archive := memory()).say(b"one\n")
    large = entry(author, random.Random(0).randbytes(2 << 20))
    author.writer.commit(Changes(deleted=["work/a"], originals={"work/a": large}))
    [pack] = archive.store.keys("sessions/s/packs/")
    del archive.store.data[pack]
    assert verify(archive).problems == {pack.removeprefix("sessions/s/"): "missing"}


def test_each_checkpoint_replaces_the_lagging_paths():
    author = FileWriter(archive := memory()).say(b"one\n")
    for lagging in (["work/a", "work/b"], ["work/b"], []):
        author.writer.commit(Changes(lagging=lagging))
        assert archive.session("s").state(author.point).lagging == lagging
        assert archive.session("s").state(author.snapshot().point).lagging == lagging
    assert not verify(archive).problems


def test_the_main_transcript_is_the_default_unless_the_summary_names_one():
    writer = FileWriter(memory()).writer
    assert writer.state.main == ""
    writer.commit(Changes())
    assert writer.state.main == TRANSCRIPT
    writer.commit(Changes(), replace(writer.summary, main="config/log.jsonl"))
    assert writer.state.main == "config/log.jsonl"
