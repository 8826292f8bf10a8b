"""The rig does what other tests take for granted."""

import json
import os
import select
import sys
import textwrap

import pytest

from tests.rig.host import PROJECT
from tests.rig.model import tool
from tests.rig.processes import Background
from tests.rig.tools import require_engine


def test_the_real_cli_plays_a_script_and_resumes(containers, model):
    model.on(
        "TAKE-NOTES",
        tool("Write", file_path="/workspaces/demo/notes.md", content="remember"),
        tool("Bash", command="git init -q . && id -u > uid"),
        "Noted.",
    )
    box = containers.run(*model.docker_args)

    result = model.ask(box, "TAKE-NOTES")
    model.ask(box, "and now?", "--resume", result["session_id"])

    assert result["result"] == "Noted."
    assert box.sh("cat notes.md uid") == "remember1000\n"
    transcript = box.read(f"/home/agent/.claude/projects/-workspaces-demo/{result['session_id']}.jsonl")
    assert {"user", "assistant"} <= {json.loads(line)["type"] for line in transcript.splitlines()}
    assert "Noted." in model.last_conversation()


@pytest.mark.parametrize(("image", "has_shell"), [("gnu", True), ("bare", False)])
def test_files_can_be_written_in_an_image_without_busybox_on_its_path(containers, image, has_shell):
    box = containers.run(image=image)

    box.write("/home/agent/a b/c", b"\xff\x00")

    assert box.read("/home/agent/a b/c") == b"\xff\x00"
    assert not box.exists("/bin/busybox")
    assert (box.exec("sh", "-c", "true", check=False).returncode == 0) == has_shell


def test_a_private_engine_keeps_its_containers_across_a_restart(private_engine):
    engine = private_engine()
    box = engine.containers.run(image="bare")
    box.write("/tmp/kept", "yes")

    engine.restart()

    assert box.start().read("/tmp/kept") == b"yes"


def test_a_private_engine_goes_with_its_containers_when_its_owner_is_killed(busybox, tmp_path, until):
    require_engine("docker")
    script = """
        import signal
        from tests.rig.containers import Containers
        from tests.rig.engine import PrivateEngine

        engine = PrivateEngine().start()
        print(engine.folder, Containers(host=engine.host).run(image="bare").pid, flush=True)
        signal.pause()
    """
    owner = Background([sys.executable, "-c", textwrap.dedent(script)], tmp_path / "log", cwd=PROJECT)
    folder, pid = owner.wait_until(owner.log).log().split()
    process = os.pidfd_open(int(pid))

    owner.kill()

    until(lambda: not os.path.exists(folder))
    assert select.select([process], [], [], 0)[0] == [process]
    os.close(process)
