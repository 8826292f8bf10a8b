"""`--here` writes into the user's own folders, so a session must not reach beyond its part of them."""

import json
import os

import pytest

from agentstated.agents.claude.slug import slug
from agentstated.errors import Exit


@pytest.fixture
def home(tmp_path):
    (tmp_path / "me/code/shop").mkdir(parents=True)
    return tmp_path / "me"


@pytest.fixture
def here(cli, stored, home, tmp_path):
    def here(cwd=home / "code/shop", code=0):
        env = {
            "HOME": home,
            "TMPDIR": tmp_path,
            "CLAUDE_CONFIG_DIR": None,
            "DOCKER_HOST": f"unix://{home}/none",
        }
        done = cli("restore", stored.id, "--here", "--json", cwd=cwd, env=env)
        assert done.returncode == code, done.stdout + done.stderr
        return json.loads(done.stdout or "null")

    return here


def test_the_session_lands_in_this_folder_and_this_users_config(stored, home, here):
    history = f"config/file-history/{stored.id}/a@v1"
    stored.commit({stored.transcript: b"{}\n", "work/a": b"a", "memory/MEMORY.md": b"m", history: b"h"})
    report, shop = here(), home / "code/shop"
    project = home / ".claude/projects" / slug(str(shop))
    assert [
        path.read_bytes()
        for path in (project / f"{stored.id}.jsonl", project / "memory/MEMORY.md", shop / "a")
    ] == [b"{}\n", b"m", b"a"]
    assert (shop / "a").stat().st_uid == os.getuid() and report["left"] == {}
    assert report["resume"] == f"cd {shop} && claude --resume {stored.id}"


def test_nothing_else_of_the_users_is_written(stored, home, here, tmp_path):
    stored.layout = stored.moved(memory="/home/agent/notes")
    outside = [
        "home/.profile",
        f"root{tmp_path}/elsewhere",
        "config/settings.json",
        "config/skills/a/SKILL.md",
        "memory/M.md",
        "project/other.jsonl",
    ]
    link = (b"", {"type": "link", "target": str(home)})
    stored.commit({stored.transcript: b"{}\n", "config/plans": link, **dict.fromkeys(outside, b"x")})
    report = here()
    assert len(report["left"]) == len(outside) + 1
    assert [path.name for path in home.rglob("*") if not path.is_dir()] == [f"{stored.id}.jsonl"]
    assert not (tmp_path / "elsewhere").exists()


def test_a_link_in_the_checkout_does_not_lead_out_of_it(stored, home, here):
    (home / "code/shop/out").symlink_to(home)
    stored.commit({"work/out/.profile": b"x"})
    assert list(here()["left"]) == [f"{home}/.profile"] and not (home / ".profile").exists()


def test_the_home_itself_is_refused(stored, home, here):
    stored.commit({"work/.profile": b"x"})
    here(cwd=home, code=Exit.FAILED)
    assert os.listdir(home) == ["code"]
