"""Faults too narrow in time to bring about through a daemon."""

import errno
import threading
from pathlib import Path

import pytest

from agentstated import config
from agentstated.errors import StoreError
from agentstated.spool.destination import Destination
from agentstated.spool.spool import SpoolSink

CHECKPOINT, PACK = "sessions/s/log/0123456789abcdef.9999999997", "sessions/s/packs/0123456789abcdef.0"


@pytest.fixture
def pipeline(cli):
    with Destination(config.load(env=cli.environment())) as pipeline:
        yield pipeline


def spool(pipeline, key):
    draft = SpoolSink(pipeline.spool, "container", "s").draft()
    draft.write(b"data")
    draft.finish(key)


def test_a_failed_upload_is_repeated_though_another_succeeded_meanwhile(pipeline, monkeypatch, until):
    put, sent = pipeline.store.put, threading.Event()

    def fail_until_the_pack_is_sent(key, data):
        if key == PACK:
            until(lambda: pipeline.uploader.failures >= 3)
            sent.set()
        elif not sent.is_set():
            raise StoreError("not now")
        put(key, data)

    monkeypatch.setattr(pipeline.store, "put", fail_until_the_pack_is_sent)
    spool(pipeline, PACK)
    spool(pipeline, CHECKPOINT)
    until(lambda: pipeline.uploader.objects_sent == 2)


def test_running_out_of_descriptors_is_not_taken_for_damage(pipeline, monkeypatch, until):
    def exhausted(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", exhausted)
        spool(pipeline, CHECKPOINT)
        assert "Too many open files" in str(until(lambda: pipeline.uploader.error))
    until(lambda: pipeline.uploader.objects_sent)
    assert pipeline.store.get(CHECKPOINT) == b"data"


def test_a_checkpoint_stays_in_the_spool_until_its_ledger_is_written(pipeline, until):
    with SpoolSink(pipeline.spool, "container", "s").holding():
        spool(pipeline, CHECKPOINT)
        spool(pipeline, other := CHECKPOINT.replace("/s/", "/other/"))
        pipeline.uploader.flush(sessions=["other"])
        assert [item.key for item in pipeline.store.objects("sessions/")] == [other]
    until(lambda: pipeline.uploader.objects_sent == 2)
