"""One session goes through every library that the command uses. scripts/test-lowest runs this too."""

import re
import urllib.request
from http.cookiejar import CookieJar

from tests.rig.exits import Script
from tests.rig.processes import Background, free_port
from tests.rig.product import EXECUTABLE

TOKEN = "made-up-0123456789-abcdefghij"
WORK = """
git init -q; echo '*.log' > .gitignore; echo one > a.txt; git add .
git -c user.name=a -c user.email=a@example.com commit -qm first
echo $API_TOKEN > token.txt; seq 1500000 > large.txt
"""
LOOK = "git log --oneline; git status --short; md5sum a.txt large.txt"


def test_a_session_is_captured_read_and_restored(cli, daemon, containers, s3, until):
    key, port, script = cli.folder / "key", free_port(), Script()
    public = re.search(r"age1\w+", cli.ok("keygen", "-o", key))[0]
    cli.env |= s3.env | {
        "AGENTSTATED_ENCRYPTION_RECIPIENTS": public,
        "AGENTSTATED_ENCRYPTION_IDENTITY_FILE": key,
        "AGENTSTATED_CAPTURE_EXCLUDE": "*.tmp",
        "AGENTSTATED_METRICS_PORT": port,
    }
    options = {"labels": {"agentstated.workspace": "w"}, "env": {"API_TOKEN": TOKEN}}
    running, first = daemon(), containers.run(**options)
    before = first.sh(f"{script.first}; {WORK}{LOOK}")
    first.stop()
    until(lambda: [(row["state"], row["pending"]) for row in cli.json("ls")] == [("closed", False)])
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        assert b"agentstated_healthy 1" in answer.read()
    assert running.stop() == 0

    assert TOKEN not in cli.ok("cat", script.id, "/workspaces/demo/token.txt")
    assert "<html" in cli.ok("export", script.id, "--format=html", "-o", "-")
    assert "agentstated" in cli.ok("completion", "bash")
    cli.ok("verify", script.id)
    viewer = Background([EXECUTABLE, "web"], cli.folder / "web.log", env=cli.environment())
    try:
        link = until(lambda: re.search(r"http://\S+", viewer.log()))[0]
        with urllib.request.build_opener(urllib.request.HTTPCookieProcessor(CookieJar())).open(link) as page:
            assert script.id[:8] in page.read().decode()
    finally:
        viewer.kill()

    second = containers.run(**options)
    cli.ok("restore", "latest", second.name)
    assert second.sh(LOOK) == before
