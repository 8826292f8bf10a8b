import time

from agentstated.state.late_start import LateStart, began_blank, note


def test_without_a_record_nothing_began_blank(tmp_path):
    note(tmp_path, "box", None)
    assert not began_blank(tmp_path, "box", "s") and not list(tmp_path.iterdir())


def test_a_session_is_judged_by_when_it_appears_and_what_the_restore_found(tmp_path):
    late = LateStart(100, intact=frozenset({"a1"}), present=frozenset({"a1.jsonl", "b2.jsonl"}))
    assert [late.covers(session, 99) for session in ("a1", "b2", "c3")] == [False, True, True]
    assert [late.covers(session, 101) for session in ("a1", "b2", "c3")] == [False, True, False]


def test_a_session_stays_blank_after_a_later_start_in_time(tmp_path):
    note(tmp_path, "box", LateStart(time.time() + 600))
    assert began_blank(tmp_path, "box", "first")
    note(tmp_path, "box", None)
    assert [began_blank(tmp_path, "box", session) for session in ("first", "second")] == [True, False]
