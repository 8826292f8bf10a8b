import os
import time

from agentstated.state import endings
from agentstated.state.endings import Ending, Endings


def end(records, container, name, started_ns):
    records.end(Ending(container, name, "store", [], True), started_ns)


def test_a_name_means_the_container_that_started_last_whichever_ends_last(tmp_path):
    records = Endings(str(tmp_path))
    records.begin("a1", "turn", 1)
    records.begin("a2", "turn", 2)
    end(records, "a1", "turn", 1)
    assert (records.resolve("turn"), records.resolve("a")) == (["a2"], ["a1", "a2"])
    assert (records.open_containers(), records.read("a2").ending) == ({"a2"}, None)
    records.begin("a1", "turn", 3)
    assert records.read("a1").ending is None


def test_records_go_by_age_and_by_count(tmp_path, monkeypatch):
    records = Endings(str(tmp_path))
    for most, days, left in ((10, 8, ["c0", "c1", "c2"]), (2, 3, ["c0", "c1"])):
        monkeypatch.setattr(endings, "_MOST", most)
        for number, age in ((1, 1), (2, 2), (3, days)):
            end(records, f"c{number}", f"name{number}", 1)
            os.utime(tmp_path / f"endings/ended/c{number}", (0, time.time() - age * 86400))
        os.utime(tmp_path / "endings/swept", (0, 0))
        end(records, "c0", "name0", 1)
        assert records.resolve("c") == left
