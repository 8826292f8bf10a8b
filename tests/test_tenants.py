"""Tenants: their settings, and how each command finds their stores."""

import json
from pathlib import Path

import pytest

from agentstated import config
from agentstated.errors import Exit, UsageError
from agentstated.redact.keyring import write_key
from agentstated.review.api import Reader
from agentstated.settings import MIB
from agentstated.spool import lookup
from agentstated.spool.destination import Destinations
from agentstated.spool.spool import Spool
from tests.rig.agents import Agent, unpacked

ACME = '[[tenants]]\nworkspaces = "acme/*"\nstore = "acme"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "config.toml").write_text(text)
        return config.load(str(tmp_path / "config.toml"), flags, {"HOME": str(tmp_path / "home")})

    return load


def test_the_first_match_wins_and_the_rest_go_to_the_default_store(load):
    settings = load(f'store = "all"\n[[tenants]]\nworkspaces = ["acme/eu/*", "b?"]\nstore = "eu"\n{ACME}')
    names = ("acme/eu/shop", "b1", "acme/shop", "acme/us/shop", "acme", "Acme/shop", "xacme/shop", "")
    stores = [Path(settings.for_workspace(name).store).name for name in names]
    assert stores == ["eu", "eu", "acme", "acme", "all", "all", "all", "all"]


def test_a_tenant_inherits_what_it_leaves_out_but_never_half_of_the_keys_or_limits(load):
    top = 's3.endpoint_url = "http://minio"\nencryption.recipients = ["ours"]\n'
    top += 'retention = { max_age = "9d", prune_every = 0 }\n'
    own = 's3.profile = "acme"\nencryption.identity_file = "/key"\nretention.max_per_workspace = 3\n'
    plain, full = (load(top + ACME + more).for_workspace("acme/shop") for more in ("", own))
    assert (plain.encryption.recipients, plain.retention.max_age) == (("ours",), 9 * 86400)
    assert (full.s3.endpoint_url, full.s3.profile, full.encryption.recipients) == ("http://minio", "acme", ())
    assert (full.retention.max_age, full.retention.prune_every) == (None, 0)
    flagged = load(top + ACME + own, **{"retention.max_per_workspace": "1"})
    assert flagged.for_workspace("acme/shop").retention.max_per_workspace == 1


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (ACME.replace("tenants", "tenant"), "did you mean tenants"),
        (ACME.replace("[[tenants]]", "[tenants]"), r"\[\[tenants\]\]"),
        ('tenants = ["acme/*"]', r"\[\[tenants\]\]"),
        (ACME.replace("workspaces", "workspace"), "entry 1 .* needs workspaces"),
        (ACME.replace('"acme/*"', "[]"), "needs workspaces"),
        (ACME.replace('"acme/*"', '["acme/*", 7]'), "needs workspaces"),
        (ACME.replace('"acme/*"', '"acme/* "'), "space"),
        (ACME.replace('"acme/*"', '"acme/*, beta/*"'), "a list for several"),
        (ACME.replace('"acme/*"', '"^acme/.*"'), "shell-style"),
        (ACME + ACME.replace("acme/*", "acme/eu/*"), "entry 2 .* never match"),
        (ACME.replace('store = "acme"', ""), "needs a store"),
        (ACME.replace('"acme"\n', '"s3:/acme"\n'), "s3://BUCKET"),
        (ACME + 'retention.max_age = "soon"', r"retention.max_age \(\[\[tenants\]\] entry 1"),
        (ACME + "[tenants.encrypton]\nrecipients = []", "did you mean encryption.recipients"),
        (ACME + 'log_level = "debug"', "above the first entry"),
        (ACME + 'secrets.key_file = "acme/key"', "lies in store"),
        ('store = "acme/"\n' + ACME + 'retention.max_age = "1d"', "given twice"),
    ],
)
def test_a_bad_entry_is_refused_by_name(load, text, named):
    with pytest.raises(UsageError, match=named):
        load(text)


class Host:
    """A default store and an encrypted tenant, with one session each."""

    def __init__(self, cli, command, capsys, folder):
        self._command, self._capsys, self.folder = command, capsys, folder
        write_key(folder / "acme.key")
        self.file, self.default, self.acme = folder / "config.toml", cli.store, folder / "acme"
        self.file.write_text(
            ACME + 'encryption.identity_file = "acme.key"\nretention.max_per_workspace = 1\n'
        )
        cli.env["AGENTSTATED_CONFIG"] = self.file
        self.ours, self.theirs = self.sync("own", "aa-ours"), self.sync("acme/shop", "aa-theirs")

    def sync(self, workspace, session):
        agent = Agent(self.folder / f"{session}-{len(workspace)}", session=session).say(
            f"words of {workspace}"
        )
        self("sync", "--root", agent.root, "--workspace", workspace)
        return agent

    def __call__(self, *args, expect=0):
        self._capsys.readouterr()
        code = self._command(*args)
        out, self.errors = self._capsys.readouterr()
        assert code == expect, self.errors
        return json.loads(out) if "--json" in args else out

    def ids(self, *args, **options):
        return [row["id"] for row in self("ls", "--json", *args, **options)]


@pytest.fixture
def host(cli, command, capsys, tmp_path):
    return Host(cli, command, capsys, tmp_path)


def test_each_store_holds_its_own_sessions_under_its_own_key(host):
    assert b"aa-theirs" not in unpacked(host.default)
    assert b"aa-ours" not in unpacked(host.acme)
    assert b"words of own" in unpacked(host.default)
    assert b"words of" not in unpacked(host.acme)
    host(
        "sync",
        "--root",
        host.theirs.root,
        "--workspace",
        "acme/x",
        "--store",
        host.default,
        expect=Exit.FAILED,
    )
    assert str(host.acme) in host.errors
    assert b"aa-theirs" not in unpacked(host.default)


def test_listings_cover_every_store_unless_one_is_named(host):
    assert host.ids() == ["aa-theirs", "aa-ours"]
    assert host.ids("--limit", "1") == host.ids("--workspace", "acme/shop") == ["aa-theirs"]
    assert host.ids("--store", host.acme) == ["aa-theirs"]
    assert host.ids("--store", host.default) == ["aa-ours"]
    assert [match["session"] for match in host("grep", "words of", "--json")] == ["aa-theirs", "aa-ours"]
    assert {each["workspace"] for each in host("du", "--json")["workspaces"]} == {"own", "acme/shop"}
    assert len(host("du", "--workspace", "acme/shop", "--json")["workspaces"]) == 1
    assert [row["ok"] for row in host("verify", "--json")] == [True, True]
    checks = {check["name"]: check["detail"] for check in host("doctor", "--store-only", "--json")}
    assert "encrypting" in checks[f"keys ({host.acme})"]
    assert "encrypting" not in checks[f"keys ({host.default})"]


def test_a_session_is_found_by_its_id_alone_unless_that_is_ambiguous(host):
    assert "words of acme/shop" in host("log", "aa-t")
    assert "words of own" in host("log", "latest", "--workspace", "own")
    host("restore", "aa-theirs", "--to", host.folder / "back")
    assert "words of acme/shop" in host("log", "words of acme/shop")
    host("pin", "aa-theirs")
    assert host("fork", "aa-theirs").strip() in host.ids("--store", host.acme)
    host("show", "nowhere", expect=Exit.NOT_FOUND)
    host.sync("acme/twin", "aa-ours")
    for words in (["show", "aa"], ["show", "latest"], ["rm", "aa-ours"]):
        host(*words, expect=Exit.USAGE)
        assert f"{host.default}, {host.acme}: say which with --workspace" in host.errors
    host("rm", "aa-ours", "--workspace", "acme/twin")
    assert host.ids("--store", host.default) == ["aa-ours"]


def test_the_python_api_reads_forks_and_restores_in_each_store(host, cli, monkeypatch):
    for name, value in cli.env.items():
        monkeypatch.setenv(name, str(value))
    reader, back = Reader(), Agent(host.folder / "back", session="aa-theirs")
    assert [row.id for row in reader.sessions()] == ["aa-theirs", "aa-ours"]
    report = reader.restore("aa-theirs", to=back.root)
    assert report.resumable and not report.partial
    assert b"words of acme/shop" in back.path(back.transcript).read_bytes()
    forks = reader.fork("aa-theirs", workspace="acme/trial", count=2)
    assert sorted(forks) == sorted(host.ids("--store", host.acme, "--workspace", "acme/trial"))
    assert [event.text for event in reader.session(forks[1]).events()] == ["words of acme/shop"]
    with pytest.raises(UsageError, match="either a container"):
        reader.restore("aa-theirs")


def test_nothing_crosses_from_one_store_to_another(host):
    host("fork", "aa-theirs", "--workspace", "own", expect=Exit.NOT_FOUND)
    host("fork", "latest", "--from-workspace", "acme/shop", "--workspace", "own", expect=Exit.FAILED)
    host("diff", "aa-ours", "aa-theirs", expect=Exit.FAILED)
    assert host.ids("--store", host.default) == ["aa-ours"]


def test_capture_leaves_out_every_tenants_store(host):
    agent = Agent(host.folder, cwd="/", session="aa-nosy").say()
    host("sync", "--root", host.folder, "--workspace", "own", "--include", "/acme/**")
    assert "/acme/" not in repr(host("show", agent.id, "--json"))


def test_each_store_is_pruned_by_its_own_policy(host):
    for workspace, session in (
        ("own", "b-ours"),
        ("acme/shop", "b-theirs"),
        ("acme/b", "c"),
        ("acme/b", "d"),
    ):
        host.sync(workspace, session)

    def pruned(*args):
        return {action["session"] for action in host("prune", "--json", *args)["actions"]}

    assert pruned("--dry-run") == {"aa-theirs", "c"}
    assert pruned("--dry-run", "--store", host.folder / "scratch", "--max-age", "0") == set()
    assert pruned("--workspace", "acme/b") == {"c"}
    assert pruned("--workspace", "own", "--max-per-workspace", "1") == {"aa-ours"}
    assert host.ids() == ["d", "b-theirs", "b-ours", "aa-theirs"]


def test_a_tenant_signs_in_with_its_own_credentials(host, s3, monkeypatch):
    key, secret = (s3.aws_env[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
    (host.folder / "credentials").write_text(
        f"[beta]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(host.folder / "credentials"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the operator's, which this store refuses")
    with host.file.open("a") as file:
        file.write(f'[[tenants]]\nworkspaces = "beta/*"\nstore = "{s3.url}"\ns3.profile = "beta"\n')
    host.sync("beta/w", "in-s3")
    assert host.ids("--store", s3.url) == ["in-s3"]


def test_a_backlog_leaves_room_on_the_disk_for_the_other_tenants(load, monkeypatch):
    settings = load(f'spool.min_free = "100MiB"\n{ACME}')
    with Destinations(settings) as destinations:
        ours, theirs = (each.spool for each in destinations)
        monkeypatch.setattr(Spool, "_free_bytes", lambda _: 300 * MIB)
        theirs._backlog.size = 201 * MIB
        assert (ours.has_room("c", urgent=False), theirs.has_room("c", urgent=False)) == (True, False)
        assert theirs.has_room("c", urgent=True)


def test_a_store_that_fails_is_named_and_the_others_are_served(host, wire, monkeypatch):
    monkeypatch.setattr(lookup, "_PATIENCE", 0.3)
    with host.file.open("a") as file:
        file.write(f'[[tenants]]\nworkspaces = "down/*"\nstore = "{wire.bucket.env["AGENTSTATED_STORE"]}"\n')
    assert host.ids("--workspace", "acme/shop") == ["aa-theirs"]
    wire.fail(403, times=1000)
    assert host.ids(expect=Exit.STORE) == ["aa-theirs", "aa-ours"]
    assert "left out s3://" in host.errors
    assert "words of own" in host("log", "aa-ours")
    assert "cannot tell whether s3://" in host.errors
    host("log", "aa-o", expect=Exit.STORE)
    host("rm", "aa-ours", expect=Exit.STORE)


@pytest.mark.parametrize("more", ["", "a second line"])
def test_two_workspaces_with_one_session_id_each_get_their_own_back(sync, command, tmp_path, more):
    first, second = (Agent(tmp_path / name, session="same") for name in ("first", "second"))
    second.write(second.transcript, first.say().path(first.transcript).read_bytes())
    if more:
        second.say(more)
        first.write("private.txt")
    for agent in (first, second):
        sync(agent, "--workspace", agent.root.name)
    for agent in (first, second):
        back = Agent(tmp_path / f"back-{agent.root.name}", session="same")
        assert command("restore", "latest", "--workspace", agent.root.name, "--to", back.root) == 0
        assert back.path(back.transcript).read_bytes() == agent.path(agent.transcript).read_bytes()
        assert back.path("private.txt").exists() == agent.path("private.txt").exists()
    sync(back, "--workspace", "third")
    assert command("show", "latest", "--workspace", "third") == 0
