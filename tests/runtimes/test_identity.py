from agentstated.runtimes import workspace
from agentstated.runtimes.workspace import COMPOSE_NUMBER, COMPOSE_PROJECT, COMPOSE_SERVICE, ENABLE, WORKSPACE

COMPOSE = {COMPOSE_PROJECT: "p", COMPOSE_SERVICE: "s"}


def name(labels, image):
    return workspace.workspace_of("box", workspace.own_labels(labels, image), {}, "h").name


def test_only_a_label_of_its_own_chooses():
    labels = {WORKSPACE: "w"}
    assert [name(labels, image) for image in ({}, labels, None)] == ["w", "name:h:box", "name:h:box"]


def test_compose_counts_when_the_number_is_its_own():
    numbered = COMPOSE | {COMPOSE_NUMBER: "1"}
    assert (name(numbered, COMPOSE), name(numbered, numbered)) == ("compose:h:p:s:1", "name:h:box")


def test_an_image_may_opt_out_but_not_in():
    assert workspace.own_labels({ENABLE: "false"}, {ENABLE: "false"}) == {ENABLE: "false"}
    assert workspace.own_labels({ENABLE: "true"}, {ENABLE: "true"}) == {}


def test_parts_cannot_spell_another_name():
    assert workspace.derived("compose", "a:b", "c") != workspace.derived("compose", "a", "b:c")
