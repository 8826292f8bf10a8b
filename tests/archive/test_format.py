import json
import random
import subprocess

import pytest

from agentstated.archive import framing, hints, names, records
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.records import MAX_PIECE
from agentstated.errors import DecryptionError, NewerFormatError, UsageError
from agentstated.settings import EncryptionSettings
from agentstated.stores.folder import FolderStore
from tests.archive.scenes import (
    KEY,
    OTHER_KEY,
    TRANSCRIPT,
    FileWriter,
    history,
    keyed,
    memory,
    prune,
    public,
    read,
    verify,
    worked,
)

CODECS = {"plain": (Codec(), Codec()), "keyed": (keyed(KEY), keyed(KEY)), "public": (public(KEY), keyed(KEY))}
PATHS = ["work/a", "work/b", "work/c", "scratch/d", "memory/m", TRANSCRIPT]


class Model:
    """What each checkpoint held, and which of its files no thinning may take."""

    def __init__(self, seed, writing, reading):
        self.random = random.Random(seed)
        self.archive = memory(writing)
        self.reader = Archive(self.archive.store, reading)
        self.authors, self.states, self.kept, self.summed = [FileWriter(self.archive)], {}, set(), set()

    def commit(self, author, close=False):
        pick, files = self.random, {}
        for path in pick.sample(PATHS, pick.randint(1, 3)):
            # Few distinct contents, so that files share pieces and return to old versions.
            data = b"%d" % pick.randrange(8) * pick.choice([1, 50])
            if pick.random() < 0.01:
                data = pick.randbytes(1_200_000)
            files[path] = pick.choice([data, data, *[author.files.get(path, b"") + data] * 3, None, b""])
            if files[path] is None:
                self.kept.add((author.point, path))
        author.write(files, close=close)
        self.states[author.point] = dict(author.files)
        if close:
            self.kept.update((author.point, path) for path in PATHS)

    def step(self):
        author, roll = self.random.choice(self.authors), self.random.random()
        if roll < 0.65 or not author.point:
            self.commit(author, close=roll < 0.08)
        elif roll < 0.82 and author.point not in self.summed:
            self.summed.add(author.point)
            author.snapshot(adopt=roll < 0.78)
        elif roll < 0.9:
            self.authors.append(fork := FileWriter(self.archive, base=author))
            if roll < 0.86:
                fork.writer.state = self.reader.session("s").state(author.point)
                fork.writer.packer.places = fork.writer.state.places
            self.commit(fork)
        elif roll > 0.95:
            self.thin()

    def thin(self):
        for author in self.authors:
            if author.writer.started:
                self.commit(author, close=True)
        self.archive.store.wait(20)
        assert not prune(self.reader).failed
        for author in self.authors:
            assert self.reader.session("s").continues(author.writer.state)

    def check(self, *, bare=False):
        for point, files in self.states.items():
            found = read(self.reader, point)
            assert found.keys() == files.keys()
            for path, data in files.items():
                precious = path.startswith(("memory", "project")) or (not bare and (point, path) in self.kept)
                assert found[path] == data or (found[path] is None and not precious)
        assert not verify(self.reader).problems


@pytest.mark.parametrize(
    ("mode", "seed"), [*(("plain", n) for n in range(12)), ("keyed", 20), ("public", 21)]
)
def test_any_history_reads_back_as_the_model_says(mode, seed):
    model = Model(seed, *CODECS[mode])
    for _ in range(50 if mode == "plain" else 30):
        model.step()
    model.thin()
    model.check()
    model.archive.store.wait(20)
    assert not prune(model.reader).failed
    model.check()
    assert not prune(model.reader, files_max_age=0).failed
    model.check(bare=True)


def test_copying_its_prefix_copies_a_session(tmp_path):
    archive = memory()
    FileWriter(archive, base=worked(archive)).say(b"five\n", close=True)
    prune(archive, thin_after=0)
    copy = Archive(FolderStore(tmp_path), Codec())
    for key in archive.store.keys("sessions/s/"):
        copy.store.put(key, archive.store.data[key])
    assert copy.find("latest").id == "s"
    assert history(copy) == history(archive)
    assert not verify(copy).problems


def test_a_newer_format_is_refused_by_name_and_not_pruned():
    archive = memory()
    key = "sessions/s/" + worked(archive).point.name
    archive.store.data[key] = b'unknown\n{"format":3,"else":[]}\n'
    with pytest.raises(NewerFormatError, match="format 3"):
        read(archive)
    assert "format 3" in str(verify(archive).problems)
    assert "format 3" in prune(archive, max_age=0).failed["s"]


def test_only_envelopes_are_cleartext():
    archive = memory(keyed(KEY))
    author = worked(archive, workspace="private-workspace", host="private-host", retain=99.0)
    prune(archive, "private-host", thin_after=0)
    assert archive.store.keys("sessions/s/marks/rollup")
    digests = [key.encode()[:16] for key in author.writer.state.places]
    for key, data in archive.store.data.items():
        for secret in (b"private", b"work/a", b"draft", b"final", b"\x28\xb5\x2f\xfd", *digests):
            assert secret not in key.encode() + data
    envelope = json.loads(archive.store.data["sessions/s/" + author.point.name].splitlines()[-1])
    expected = "format writer sequence parent digest workspace sections closed retain store_time"
    assert list(envelope) == expected.split()


def test_each_recipient_can_read_and_nobody_else():
    archive = memory(public(KEY, OTHER_KEY))
    author = worked(archive)
    for key in (KEY, OTHER_KEY):
        assert read(Archive(archive.store, keyed(key))) == author.files
    with pytest.raises(DecryptionError, match=r"set encryption\.identity_file"):
        read(archive)
    with pytest.raises(DecryptionError, match="another key"):
        read(Archive(archive.store, keyed(type(KEY).generate())))


def test_settings_that_cannot_be_honoured_never_mean_plaintext(tmp_path, require):
    with pytest.raises(UsageError) as refusal:
        Codec.from_settings(EncryptionSettings(recipients=(str(KEY),)))
    assert str(KEY) not in str(refusal.value)
    settings = EncryptionSettings(identity_file=str(tmp_path / "key"))
    with pytest.raises(DecryptionError, match="cannot read"):
        Codec.from_settings(settings)
    subprocess.run([require("age-keygen"), "-o", tmp_path / "key"], check=True, capture_output=True)
    assert len(Codec.from_settings(settings).recipients) == 1
    (tmp_path / "key").write_text("# nothing\n")
    with pytest.raises(DecryptionError):
        Codec.from_settings(settings)


@pytest.mark.parametrize("size", [0, MAX_PIECE + 1])
def test_a_piece_that_no_reader_would_accept_is_not_written(size):
    with pytest.raises(ValueError, match="piece"):
        FileWriter(memory()).writer.packer.add(bytes(size))


def test_keys_that_are_not_ours_are_passed_over_and_left():
    archive = memory()
    worked(archive)
    writer = "0" * 16
    strays = [
        "sessions/README",
        f"sessions/{'.' * 70}/x",
        "sessions/_73/x",
        f"sessions/s/marks/{writer}.0000000001",
        f"sessions/s/marks/{writer}.0000000001.snapshot.start-{writer}",
        f"hints/{'9' * 400}.s.{writer}",
        f"hints/{'1' * 13}.{'!' * 70}.{writer}",
    ]
    for key in strays:
        archive.store.put(key, b"?")
    assert list(archive.ids()) == ["s"]
    assert {hint.session for hint in hints.recent(archive.store)} == {"s"}
    assert len(archive.find("latest").branches) == 1
    assert not prune(archive, max_age=0).failed
    assert archive.store.data.keys() >= set(strays)
    assert names.point(strays[3].removeprefix("sessions/s/")) is None


@pytest.mark.parametrize("count", [2, 3, 6, 7])
@pytest.mark.parametrize("more", [{}, {"removed": ["work/gone"]}], ids=["alone", "with-other-fields"])
def test_a_record_that_is_encoded_in_slices_reads_back_the_same(count, more, monkeypatch):
    monkeypatch.setattr(framing, "_LARGE_MAP", 2)
    monkeypatch.setattr(framing, "_SLICE", 2)
    files = {f"work/{n}": records.Entry("artifact", 0o644, n) for n in range(count)}
    changes, codec = records.Changes(files=files, originals=files, **more), Codec()
    own_digest, block = framing.encode_record(codec, changes)
    data = codec.open(block, framing.MAX_RECORD)
    assert records.digest(data) == own_digest and records.parse(data, records.Changes) == changes
