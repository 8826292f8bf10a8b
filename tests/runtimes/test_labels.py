import pytest

from agentstated.runtimes import labels


@pytest.mark.parametrize("name", ["agentstated.restor", "agentstate.restore", "Agentstated.Restore"])
def test_a_misspelt_label_is_named_with_the_one_that_was_meant(name):
    assert labels.misspelt([name]) == [
        f"the label {name} is unknown, and has no effect: did you mean agentstated.restore?"
    ]


def test_known_labels_and_those_of_other_programs_pass():
    assert labels.misspelt([*labels.KNOWN, "agentstated-test", "backup.restore", "agent.workspace"]) == []


def test_the_enable_label_overrides_the_setting():
    assert labels.is_enabled({labels.ENABLE: "true"}, opt_in=True)
    assert not labels.is_enabled({labels.ENABLE: " Off"}, opt_in=False)
    assert [labels.is_enabled({}, opt_in=opt_in) for opt_in in (False, True)] == [True, False]
