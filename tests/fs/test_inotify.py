"""`Watches` uses watchdog's inotify backend, which is not public. These fail if that changes."""

import threading

import pytest

from agentstated.fs.inotify import Watches
from agentstated.fs.local import LocalFilesystem


@pytest.fixture
def heard(tmp_path, until):
    """Watches /a and /a/b, and waits until a path has been hinted."""
    (tmp_path / "a/b").mkdir(parents=True)
    with LocalFilesystem.of_folder(tmp_path) as fs:
        watches, paths = Watches(fs.handles, lambda: None), set()
        for folder in ("/a", "/a/b", "/later"):
            watches.add(folder)
        fs.forget()
        assert not watches.incomplete
        yield lambda path: until(lambda: paths.update(watches.take()[0]) or path in paths, 5)
        watches.close()


def test_a_write_a_move_and_a_folder_that_comes_later_are_each_hinted(heard, tmp_path):
    (tmp_path / "a/b/file").write_text("x")
    assert heard("/a/b/file")
    (tmp_path / "a/b").rename(tmp_path / "a/c")
    assert heard("/a/b") and heard("/a/c")
    (tmp_path / "later").mkdir()
    assert heard("/later")


def test_a_watch_takes_no_thread_of_its_own(heard, tmp_path):
    before = threading.active_count()
    with LocalFilesystem.of_folder(tmp_path) as fs:
        watches = Watches(fs.handles, lambda: None)
        for number in range(50):
            (tmp_path / str(number)).mkdir()
            watches.add(f"/{number}")
        assert threading.active_count() <= before
        watches.close()
