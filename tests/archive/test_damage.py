import json
import random
import tracemalloc
from contextlib import suppress

import pytest
import zstandard
from msgspec.structs import replace

from agentstated.archive import framing, names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.names import Point
from agentstated.archive.packer import Packer
from agentstated.archive.records import Envelope, digest
from agentstated.archive.sink import StoreSink
from agentstated.errors import DamagedError, Error
from tests.archive.scenes import (
    KEY,
    TRANSCRIPT,
    FileWriter,
    history,
    keyed,
    memory,
    prune,
    read,
    verify,
    worked,
)

PREFIX = "sessions/s/"


def rich(codec):
    """Two writers, a pack, a snapshot, and a rollup for the first writer."""
    archive = memory(codec)
    first = worked(archive)
    archive.store.wait(31)
    prune(archive)
    assert archive.session("s").continues(first.writer.state)
    second = FileWriter(archive, base=first)
    second.writer.packer.add(b"packed")
    second.writer.packer.flush()
    second.say(b"five\n", {"work/p": b"packed"}).say(b"six\n").snapshot().say(b"seven\n", close=True)
    return archive


def read_everything(archive, points):
    """Whatever can be read. Only our own errors may stand in the way."""
    found = {}
    for point in points:
        with suppress(Error):
            found[point] = read(archive, point)
        with suppress(Error):
            archive.session("s").header(point)
    with suppress(Error):
        archive.find("latest").at("2030-01-01")
    return found


@pytest.mark.parametrize(("codec", "rounds"), [(Codec(), 8), (keyed(KEY), 1)], ids=["plain", "encrypted"])
def test_damage_gives_an_error_or_the_right_bytes_and_verify_finds_it(codec, rounds):
    archive, pick = rich(codec), random.Random(1)
    session = archive.session("s")
    points = session.history(session.branch().head)
    truth, head = read_everything(archive, points), verify(archive).heads[0].digest
    keys = [key for key in archive.store.keys(PREFIX) if archive.store.data[key]]
    for key in keys:
        data = archive.store.data[key]
        variants = [None, b""]
        for _ in range(rounds):
            at = pick.randrange(len(data))
            flipped = data[:at] + bytes([data[at] ^ 1 << pick.randrange(8)]) + data[at + 1 :]
            variants += [flipped, flipped[::-1] if at % 4 == 0 else data[:at]]
        variants += [archive.store.data[other] for other in pick.sample(keys, 2) if other != key]
        for variant in variants:
            twin = Archive(archive.store.copy(), codec)
            twin.store.data.pop(key) if variant is None else twin.store.data.update({key: variant})
            found = read_everything(twin, points)
            for point, files in found.items():
                assert all(data in (truth[point][path], None) for path, data in files.items())
                assert files.keys() == truth[point].keys()
            verdict = verify(twin, head=head)
            assert verdict.problems or verdict.locked or found == truth, key
            prune(twin, thin_after=0)


HOSTILE = [None, -1, 0, 2**31, 2**70, 1e308, "", "x", "../../other/log", [], {}, [[]], True, "0" * 64]


def leaves(value):
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from leaves(value[key])


def test_well_formed_but_hostile_records_give_only_our_errors():
    archive, pick = memory(), random.Random(2)
    author = FileWriter(archive).say(b"one\n", {"work/a": b"a"}).say(b"two\n", {"work/a": b"b"}, close=True)
    key = PREFIX + author.point.name
    data, sections = archive.store.data[key], archive.session("s").objects.sections(author.point)
    envelope, end = framing.last_line(data, Envelope)
    inline = data[: end - sum(envelope.sections)]
    refused = 0
    for _ in range(300):
        packing = {"places": {key: list(place) for key, place in sections.packing.places.items()}}
        records = [json.loads(sections.changes), packing, json.loads(sections.header)]
        holder, at = pick.choice([leaf for record in records for leaf in leaves(record)])
        holder[at] = pick.choice(HOSTILE)
        records[2]["changes"] = digest(json.dumps(records[0]).encode())
        encoded = [json.dumps(record).encode() for record in records]
        blocks = [archive.codec.encode(part) for part in encoded]
        line = json.loads(data[end:]) | {"digest": digest(encoded[2]), "sections": [*map(len, blocks)]}
        twin = Archive(archive.store.copy(), archive.codec)
        twin.store.data[key] = b"".join([inline, *blocks, b"\n", json.dumps(line).encode(), b"\n"])
        found = read_everything(twin, [author.point])
        refused += not found
        assert found or verify(twin).problems
        prune(twin, thin_after=0)
        assert all(subject[0].startswith(PREFIX) for method, subject in twin.store.calls if method == "get")
    assert refused > 100


def test_a_forged_name_or_size_is_refused_without_a_large_allocation():
    archive = memory()
    author = FileWriter(archive).say(b"one\n")
    archive.store.put(PREFIX + Point(author.point.writer, 7_000_000).name, b"")
    packer = zstandard.ZstdCompressor(level=1).compressobj(size=400 << 20)
    bomb = b"".join(packer.compress(bytes(1 << 20)) for _ in range(400)) + packer.flush()
    tracemalloc.start()
    try:
        with pytest.raises(DamagedError, match="missing"):
            read(archive)
        assert verify(archive).heads[0].last_good == author.point.id
        with pytest.raises(DamagedError, match="plausible size"):
            archive.codec.open(bomb, framing.MAX_RECORD)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_verify_names_the_damage_and_the_last_good_checkpoint():
    archive = memory()
    first = FileWriter(archive).say(b"one\n").say(b"two\n")
    second = first.point
    first.say(b"three\n", {"work/big": random.Random(0).randbytes(1_500_000)}, close=True)
    FileWriter(archive, base=first).say(b"four\n")
    assert verify(archive).heads[0].last_good == verify(archive).heads[0].checkpoint
    (pack,) = archive.store.keys(PREFIX + names.PACKS)
    del archive.store.data[pack]
    verdict = verify(archive)
    assert verdict.problems == {pack.removeprefix(PREFIX): "missing"}
    assert verdict.heads[0].last_good == second.id
    del archive.store.data[PREFIX + second.name]
    verdict = verify(archive)
    assert verdict.problems[f"checkpoint {second.id}"] == "missing"
    assert verdict.heads[0].last_good == f"{second.writer}.1"


def test_a_recorded_head_shows_a_chain_that_was_cut_or_has_grown():
    archive = memory()
    author = worked(archive)
    recorded = verify(archive).heads[0].digest
    assert recorded == author.writer.state.digest
    cut = Archive(archive.store.copy(), archive.codec)
    del cut.store.data[PREFIX + author.point.name]
    assert not verify(cut).problems
    assert recorded in verify(cut, head=recorded).problems
    FileWriter(archive, base=author).say(b"five\n").say(b"six\n")
    verdict = verify(archive, head=recorded)
    assert (verdict.problems, verdict.recorded, verdict.later) == ({}, author.point.id, 2)


@pytest.mark.parametrize("forged", [b"one\ntwo\n", b"one\nTWO\n"])
def test_a_snapshot_must_hold_the_same_bytes_as_its_chain(forged):
    archive = memory()
    state = FileWriter(archive).say(b"one\n").say(b"two\n").writer.state
    packer, changes = (
        Packer(StoreSink(archive.store), archive.codec, "s", state.point.writer, {}),
        state.whole(),
    )
    changes.files = {TRANSCRIPT: replace(state.files[TRANSCRIPT], pieces=(packer.add(forged),))}
    point, header = Point(state.point.writer, 2, snapshot=True), state.header
    packer.commit(point, state.digest, changes, header.time, header.provenance, header.summary)
    assert list(verify(archive).problems) == ([] if forged.islower() else [point.name])


def test_a_damaged_snapshot_is_read_around():
    archive = memory()
    worked(archive)
    before = history(archive)
    archive.store.data[next(key for key in archive.store.data if key.endswith(".snapshot"))] = b"junk"
    assert history(archive) == before


def test_verify_fetches_each_object_once():
    archive = rich(Codec())
    archive.store.calls.clear()
    assert not verify(archive).problems
    fetched = sorted(subject[0] for method, subject in archive.store.calls if method == "get")
    assert fetched == [key for key in archive.store.keys(PREFIX) if archive.store.data[key]]
    assert archive.store.counts()["list"] == 1
