"""The real CLI works under the daemon, and each moment is compared with what was there at the time."""

import json
import random
import time

import pytest

from tests.rig.model import tool
from tests.rig.waiting import until

WORK = "/workspaces/demo"
GIT = "git -c user.name=A -c user.email=a@example.com"
VIEW = f"""cd {WORK}; find . -name mine -o -path ./.git -prune -o -print | sort | xargs stat -c '%n %a %F'
find . -name mine -o -path ./.git -prune -o -type f -print | sort | xargs -r md5sum
git --no-optional-locks status -sb -- ':!mine'; git log --all --format='%H %s %D'; git stash list"""
PAUSE = 0.5


def calls(count):
    """The first few are one of each kind."""
    chance = random.Random(count)
    yield tool("Write", file_path=f"{WORK}/notes.txt", content="0")
    for number in range(1, count):
        shell = [
            f"echo {number} >> kept; mkdir -p d{number}/e; echo x > d{number}/e/f; rm -f doomed",
            f"git checkout -qb b{number}; git add -A; {GIT} commit -qm c{number} --allow-empty",
            f"echo s >> kept; {GIT} stash -q; mv src moved{number}; mkdir -m 700 src; ln -s a src/l",
        ]
        kinds = [tool("Bash", command=command) for command in shell]
        kinds.append(tool("Write", file_path=f"{WORK}/new/{number}.txt", content=str(number)))
        yield kinds[number - 1] if number <= len(kinds) else chance.choice(kinds)


def assert_blame_names_each_call(cli, session, ids, views):
    """`views` show the tree before each call, and at the end."""
    sums = [
        dict(reversed(line.split("  ")) for line in view.splitlines() if "  ./" in line) for view in views
    ]
    for path in sums[-1]:
        changed = [
            call
            for call, old, new in zip(ids, sums, sums[1:], strict=False)
            if old.get(path) != new.get(path)
        ]
        if changed:
            assert [event["call"] for event in cli.json("log", session, "--path", path)] == changed, path
            for line in cli.json("blame", path, "--session", session):
                assert line["doubt"] == "" and line["call"] in (*changed, ""), (path, line)
            assert line["call"] == changed[-1] or path == "./kept", (path, line)
            if path == "./kept":
                for line in cli.json("blame", path, "--session", session)[1:]:
                    assert line["text"].startswith(f"echo {line['content']} >> kept"), line


@pytest.mark.parametrize("count", [3, pytest.param(100, marks=[pytest.mark.soak, pytest.mark.timeout(900)])])
def test_a_rewind_to_each_call_is_exact_and_a_fork_resumes(cli, daemon, containers, model, count):
    daemon()
    box, views = containers.run(*model.docker_args), []
    box.sh(f"cd {WORK}; git init -qb main .; mkdir src; for f in kept doomed src/a; do echo $f > $f; done")
    box.sh(f"cd {WORK}; git add .; {GIT} commit -qm base")

    def recorded(step):
        def answer(_):
            time.sleep(PAUSE)
            views.append(box.sh(VIEW))
            return step

        return answer

    edit = tool("Edit", file_path=f"{WORK}/notes.txt", old_string="0", new_string="edited")
    first, *rest = calls(count)
    task = tool(
        "Agent", description="Help", prompt="INNER", subagent_type="general-purpose", run_in_background=False
    )
    model.on("INNER", recorded(tool("Bash", command="echo inner > inner; rm notes.txt")), recorded("Helped."))
    model.on("WORK", *map(recorded, [first, edit, task, *rest, "Done."]))
    session = model.ask(box, "WORK", "--allowedTools", "Agent")["session_id"]
    del views[4]
    until(lambda: "Done." in cli("log", session).stdout)
    box.write(f"{WORK}/mine", "written after the turn")
    ids = [event["call"] for event in cli.json("log", session) if event["kind"] == "tool_call"]
    assert len(ids) == len(views) - 1
    assert_blame_names_each_call(cli, session, ids, views)
    assert [e["text"] for e in cli.json("log", session) if e["kind"] == "prompt"] == ["WORK", "INNER"]
    fork = cli.ok("fork", session, "--before", ids[2]).strip()

    for call, view in reversed(list(zip(ids, views, strict=False))):
        report = json.loads(cli.ok("rewind", session, box, "--before", call, "--json"))
        found = box.sh(VIEW)
        assert found == view, (ids.index(call), set(found.splitlines()) ^ set(view.splitlines()), report)
        assert list(report["left"]) == [f"{WORK}/mine"], call
    model.ask(box, "AGAIN", "--resume", session)
    assert "WORK" in model.last_conversation() and ids[0] not in model.last_conversation()

    other = containers.run(*model.docker_args)
    cli.ok("restore", fork, other)
    assert other.sh(VIEW) == views[2]
    assert model.ask(other, "ONWARD", "--resume", fork)["session_id"] == fork
    assert ids[1] in model.last_conversation() and ids[2] not in model.last_conversation()
