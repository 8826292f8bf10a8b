"""The main job, with the real CLI."""

from tests.rig.model import tool

LISTING = """
find {0} -type f -o -type l | sort | xargs stat -c '%n %a %u:%g %s'
find {0} -type f | sort | xargs md5sum
"""


def test_a_session_from_a_removed_container_resumes_in_a_new_one(
    cli, daemon, containers, model, s3, until, tmp_path
):
    cli.env |= s3.env
    first = daemon()
    model.on(
        "MAKE-NOTES",
        tool("Write", file_path="/workspaces/demo/notes/a.md", content="first note\n"),
        tool(
            "Bash",
            command="echo true > run.sh; chmod 750 run.sh; ln -s run.sh go; echo be brief > CLAUDE.md",
        ),
        tool("Bash", command="seq 1 60000"),
        tool("Agent", description="help", prompt="SUB-TASK", subagent_type="general-purpose"),
        "All done.",
    )
    model.on(
        "SUB-TASK", tool("Write", file_path="/workspaces/demo/sub.txt", content="from below\n"), "Helped."
    )
    a = containers.run(*model.docker_args)
    session = model.ask(a, "MAKE-NOTES")["session_id"]
    scratchpad = f"/tmp/claude-1000/-workspaces-demo/{session}/scratchpad"
    a.sh(f"mkdir -p {scratchpad} && echo draft > {scratchpad}/draft.txt")
    places = f"/workspaces/demo /home/agent/.claude/projects /tmp/claude-1000/*/{session}"
    before = a.sh(LISTING.format(places))
    assert all(name in before for name in ("tool-results/", "subagents/agent-", "sub.txt", "draft.txt"))
    a.remove()
    until(lambda: [row for row in cli.json("ls") if not row["live"] and not row["pending"]])
    assert first.stop() == 0

    cli.env["AGENTSTATED_STATE_DIR"] = str(tmp_path / "empty")
    b = containers.run(*model.docker_args)
    cli.ok("restore", session, b.name)
    assert b.sh(LISTING.format(places)) == before

    daemon()
    model.on("AND-NOW", "Second answer.")
    assert model.ask(b, "AND-NOW", "--resume", session)["session_id"] == session
    assert "MAKE-NOTES" in str(model.last_conversation())
    until(lambda: "Second answer." in cli.ok("log", session))
    (row,) = cli.json("ls")
    assert (row["id"], row["branches"], row["live"], row["complete"]) == (session, 1, True, False)
