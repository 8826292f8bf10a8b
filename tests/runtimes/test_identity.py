import pytest

from agentstated.runtimes import workspace
from agentstated.runtimes.labels import ENABLE, WORKSPACE
from agentstated.runtimes.workspace import COMPOSE_NUMBER, COMPOSE_PROJECT, COMPOSE_SERVICE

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


def devcontainer(folder, config=None, **more):
    config = config or f"{str(folder).rstrip('/')}/.devcontainer/devcontainer.json"
    labels = {workspace.LOCAL_FOLDER: str(folder), workspace.CONFIG_FILE: str(config), **more}
    return workspace.workspace_of("box", labels, {}, "h")


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "disk/shop").mkdir(parents=True)
    (tmp_path / "link").symlink_to("disk")
    return tmp_path.resolve() / "disk/shop"


@pytest.mark.parametrize("spelling", ["link/shop", "disk/shop/", "disk//shop", "disk/./shop/../shop"])
def test_one_checkout_is_one_workspace_and_knows_its_old_name(checkout, tmp_path, spelling):
    folder = f"{tmp_path}/{spelling}"
    config = f"{folder.rstrip('/')}/.devcontainer/devcontainer.json"
    assert devcontainer(folder).name == devcontainer(checkout).name == devcontainer(checkout, config).name
    assert workspace.derived("devcontainer", "h", folder, config).name in devcontainer(folder).former


def test_a_drive_letter_has_no_case():
    assert devcontainer("C:\\src\\", "C:\\src\\d.json").name == devcontainer("c:\\src", "c:/src/d.json").name


def test_a_link_inside_the_checkout_does_not_choose_the_workspace(checkout, tmp_path):
    before = devcontainer(checkout)
    (checkout / ".devcontainer").symlink_to(tmp_path)
    assert devcontainer(checkout) == before != devcontainer(checkout, checkout / "other.json")


def test_a_devcontainer_with_a_workspace_label_is_still_one():
    named = devcontainer("/srv/shop", **{WORKSPACE: "shop"})
    assert (named.name, named.is_devcontainer, named.former) == ("shop", True, ())
