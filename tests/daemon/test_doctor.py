import errno
import json
import shutil
import time
from types import SimpleNamespace

from agentstated.daemon import doctor as checks
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.container import Container, Workspace
from agentstated.runtimes.folder import FolderAccess
from tests.rig.engine import docker
from tests.rig.tools import require_root


def doctor(cli, *args, **env):
    done = cli("doctor", "--json", *args, env=env)
    return done.returncode, {c["name"]: f"{c['result']}: {c['detail']}" for c in json.loads(done.stdout)}


def test_the_store_is_really_written_and_only_a_denied_delete_is_forgiven(cli, wire, s3):
    cli.env |= wire.env | {"DOCKER_HOST": f"unix://{cli.folder}/absent.sock"}
    assert cli.ok("doctor", "--store-only").count("ok ") == 3
    assert [request.method for request in wire.requests] == ["PUT", "GET", "GET", "POST", "GET"]
    assert s3.keys() == []
    code, found = doctor(cli)
    assert (code, "set DOCKER_HOST" in found["engine"]) == (6, True)
    wire.fail(403, times=None, method="POST", code="AccessDenied")
    code, found = doctor(cli, "--store-only")
    assert (code, found["store"][:7]) == (0, "warning")
    wire.fail(403, times=None, method="PUT", code="AccessDenied")
    code, found = doctor(cli, "--store-only")
    assert (code, "the bucket's policy" in found["store"]) == (5, True)


def test_a_missing_key_and_a_full_disk_come_with_their_remedy(cli):
    code, found = doctor(cli, "--store-only", AGENTSTATED_ENCRYPTION_IDENTITY_FILE=cli.folder / "absent")
    assert (code, "identity_file" in found["keys"]) == (8, True)
    code, found = doctor(cli, AGENTSTATED_SPOOL_MIN_FREE=4 * shutil.disk_usage(cli.folder).total)
    assert (code, "lower spool.min_free" in found["spool disk"]) == (5, True)


def test_each_containers_access_is_explained_and_nothing_is_run_in_it(cli, containers, label):
    require_root()
    box = containers.run("--rm")
    shy = containers.run(labels={"agentstated.enable": "false"})
    began = time.time()
    code, found = doctor(cli)
    assert code == 0
    assert {name for name in found if " test-" in name} == {f"container {box}", f"container {shy}"}
    assert found[f"container {box}"].startswith("ok: direct access")
    assert "left alone" in found[f"container {shy}"]
    through_api = doctor(cli, "--access", "exec")[1][f"container {box}"]
    assert through_api.startswith("warning: exec access (the access setting is exec)")
    assert not docker(
        "events", f"--since={began}", f"--until={time.time()}", f"--filter=label={label}"
    ).stdout


def test_a_low_inotify_limit_names_the_sysctl(tmp_path, monkeypatch, cli):
    for name, value in (
        ("max_user_watches", 8192),
        ("max_user_instances", 128),
        ("max_queued_events", 16384),
    ):
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(checks, "INOTIFY", tmp_path)
    found = checks.of_host(checks.config.load(env=cli.environment()))
    check = next(check for check in found if check.name == "inotify")
    assert "`sysctl fs.inotify.max_user_watches=65536`" in check.detail


def test_agent_state_that_cannot_be_read_fails_the_check(agent, monkeypatch):
    container = Container("c" * 64, "box", Workspace("w", "label"), env={"HOME": "/home/agent"})
    runtime = SimpleNamespace(attach=lambda *_: FolderAccess(str(agent.root), container))
    settings = SimpleNamespace(access="auto")
    assert checks._try_access("box", runtime, container, settings).result == "ok"
    scan = LocalFilesystem.scan

    def guarded(files, path):
        # Root, which runs the tests, is refused nothing.
        if path == agent.project:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scan(files, path)

    monkeypatch.setattr(LocalFilesystem, "scan", guarded)
    check = checks._try_access("box", runtime, container, settings)
    assert (check.exit_code, f"{agent.project}: Permission denied" in check.detail) == (6, True)
