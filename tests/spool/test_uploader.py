"""Faults too narrow in time to bring about through a daemon."""

import errno
import threading
from pathlib import Path

import pytest

from agentstated import config
from agentstated.errors import StoreError
from agentstated.spool.destination import Destination
from agentstated.spool.sink import SpoolSink

CHECKPOINT, PACK = "sessions/s/log/0123456789abcdef.9999999997", "sessions/s/packs/0123456789abcdef.0"


@pytest.fixture
def destination(cli):
    with Destination(config.load(env=cli.environment())) as destination:
        yield destination


def spool(destination, key):
    draft = SpoolSink(destination.spool, "container", "s").draft()
    draft.write(b"data")
    draft.finish(key)


def test_a_failed_upload_is_repeated_though_another_succeeded_meanwhile(destination, monkeypatch, until):
    put, sent = destination.store.put, threading.Event()

    def fail_until_the_pack_is_sent(key, data):
        if key == PACK:
            until(lambda: destination.uploader.failures >= 3)
            sent.set()
        elif not sent.is_set():
            raise StoreError("not now")
        put(key, data)

    monkeypatch.setattr(destination.store, "put", fail_until_the_pack_is_sent)
    spool(destination, PACK)
    spool(destination, CHECKPOINT)
    until(lambda: destination.uploader.objects_sent == 2)


def test_running_out_of_descriptors_is_not_taken_for_damage(destination, monkeypatch, until):
    def exhausted(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", exhausted)
        spool(destination, CHECKPOINT)
        assert "Too many open files" in str(until(lambda: destination.uploader.error))
    until(lambda: destination.uploader.objects_sent)
    assert destination.store.get(CHECKPOINT) == b"data"


def test_a_checkpoint_stays_in_the_spool_until_its_ledger_is_written(destination, until):
    with SpoolSink(destination.spool, "container", "s").holding():
        spool(destination, CHECKPOINT)
        spool(destination, other := CHECKPOINT.replace("/s/", "/other/"))
        destination.uploader.flush(sessions=["other"])
        assert [item.key for item in destination.store.objects("sessions/")] == [other]
    until(lambda: destination.uploader.objects_sent == 2)
