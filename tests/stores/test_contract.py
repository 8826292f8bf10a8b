"""What every store does, whatever is behind it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentstated.errors import MissingObjectError
from agentstated.stores import s3
from agentstated.stores.folder import FolderStore
from tests.rig import servers

OTHER = pytest.mark.other_stores
KEYS = ["a/1", "a/2", "a/deep/3", "ab", "b/1", "c/1"]


@pytest.fixture(scope="module")
def seaweedfs_server(tmp_path_factory, require):
    require("weed")
    with servers.SeaweedFS(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture(scope="module")
def garage_server(tmp_path_factory, require):
    require("garage")
    with servers.Garage(tmp_path_factory.mktemp("garage")) as server:
        yield server


@pytest.fixture(
    params=["folder", "moto", "minio", *(pytest.param(name, marks=OTHER) for name in ("seaweedfs", "garage"))]
)
def store(request, tmp_path, sign_in):
    if request.param == "folder":
        return FolderStore(tmp_path / "store")
    return sign_in(request.getfixturevalue(f"{request.param}_server").bucket()).store()


@pytest.fixture
def filled(store):
    for key in reversed(KEYS):
        store.put(key, key.encode())
    return store


def keys(store, prefix="", **options):
    return [item.key for item in store.objects(prefix, **options)]


def test_objects_come_back_whole(store):
    for size in (0, 1, 3 << 20):
        data = random.Random(size).randbytes(size)
        store.put(f"x/{size}", data)
        assert store.get(f"x/{size}") == data


def test_a_repeated_put_is_harmless(store):
    store.put("k", b"same")
    store.put("k", b"same")
    assert [(item.key, item.size) for item in store.objects("")] == [("k", 4)]


def test_a_range_gives_what_there_is(store):
    for key, data in (("ten", b"0123456789"), ("empty", b"")):
        store.put(key, data)
        for start in (0, 3, 9, 10, 50, -1, -10, -50):
            for length in (None, 0, 2, 50):
                assert store.get(key, start, length) == data[start:][:length], (key, start, length)


def test_a_missing_object_is_named(filled):
    for key in ("nothing", "ab/below", "a/3"):
        for start in (0, 5, -5):
            with pytest.raises(MissingObjectError, match=key):
                filled.get(key, start)


def test_an_empty_store_lists_nothing(store):
    assert keys(store) == keys(store, "a/b/") == list(store.folders("")) == []


def test_listings_honour_prefix_start_and_limit(filled):
    for prefix in ("", "a", "a/", "a/d", "b/1", "nothing/"):
        for after in ("", "0", "a", "a/", "a/0", "a/1", "a/deep", "a/deep/", "ab", "z"):
            wanted = [key for key in KEYS if key.startswith(prefix) and key > after]
            assert keys(filled, prefix, after=after) == wanted, (prefix, after)
    assert keys(filled, after="a/1", limit=2) == KEYS[1:3]
    assert keys(filled, limit=0) == []


def test_keys_sort_by_their_bytes(store):
    ordered = ["s/B", "s/a-1", "s/a.1", "s/a0", "s/a_1", "s/a~"]
    for key in reversed(ordered):
        store.put(key, b"")
    assert keys(store, "s/") == ordered


def test_a_folder_whose_name_starts_another_is_listed(store):
    ordered = ["s/a-2/", "s/a/", "s/a0/"]
    for folder in ordered:
        store.put(folder + "k", b"")
    assert list(store.folders("s/")) == ordered
    assert keys(store, "s/") == [folder + "k" for folder in ordered]


def test_a_listing_carries_the_stores_time(store, tmp_path):
    store.put("k", b"")
    (tmp_path / "now").touch()
    (item,) = store.objects("")
    assert item.modified == pytest.approx((tmp_path / "now").stat().st_mtime, abs=600)


def test_folders_end_at_the_next_slash(filled):
    assert list(filled.folders("")) == ["a/", "b/", "c/"]
    assert list(filled.folders("a")) == ["a/"]
    assert list(filled.folders("a/")) == ["a/deep/"]
    assert list(filled.folders("", after="a/")) == ["b/", "c/"]
    assert list(filled.folders("", after="b")) == ["b/", "c/"]


def test_listings_and_deletes_span_pages(filled, monkeypatch):
    monkeypatch.setattr(s3, "PAGE", 2)
    assert keys(filled) == KEYS
    assert keys(filled, limit=5) == KEYS[:5]
    assert list(filled.folders("")) == ["a/", "b/", "c/"]
    filled.delete(KEYS[1:])
    assert keys(filled) == KEYS[:1]


def test_escaped_names_survive(store):
    folder = "s/%2F%41 +&=~/"
    store.put(folder + "k", b"x")
    assert keys(store, "s/%2F") == [folder + "k"]
    assert list(store.folders("s/")) == [folder]
    assert store.get(folder + "k") == b"x"
    store.delete([folder + "k"])
    assert keys(store) == []


def test_deleting_what_is_gone_is_no_error(filled):
    filled.delete([])
    filled.delete(["b/1", "never/was"])
    filled.delete(["b/1"])
    assert keys(filled) == [key for key in KEYS if key != "b/1"]


def test_threads_share_a_store(store):
    def write_and_read(number):
        store.put(f"t/{number:02}", bytes([number]))
        return store.get(f"t/{number:02}")[0]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(write_and_read, range(24))) == list(range(24))


@pytest.mark.parametrize("skew", [0, 600, -600])
def test_a_write_tells_the_stores_time(store, skew):
    store.clock.host = lambda: time.time() + skew
    store.put("k", b"")
    assert store.clock.known
    assert store.clock.offset == (pytest.approx(-skew, abs=5) if skew else 0)


def test_a_copy_is_made_only_of_the_same_bytes_and_outlives_its_source(store):
    store.put("a/source", b"same")
    store.put("a/other", b"else")
    for key, source in (("b/1", "a/source"), ("b/2", "a/other"), ("b/3", "a/missing"), ("b/4", None)):
        assert store.put_copy(key, b"same", source) == (source == "a/source")
    store.put_copy("b/1", b"same", "a/source")
    store.delete(["a/source"])
    assert [store.get(key) for key in keys(store, "b/")] == [b"same"] * 4
