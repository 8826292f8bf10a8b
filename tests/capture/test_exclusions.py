import subprocess

import pytest

from agentstated.capture.scan.exclusions import rebuildable
from agentstated.redact.credential_files import (
    is_credential_file,
    is_credential_folder,
    is_git_config,
    is_private_key,
    scrub_git_config,
)

PEM = b"-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA\n"


def test_folders():
    for path in ("/h/.ssh", "/h/.config/gh", ".config/gcloud"):
        assert is_credential_folder(path)
    for name in ("build", "gh", ".git"):
        assert not is_credential_folder(f"/w/{name}")
    for marker in ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta"):
        assert rebuildable([marker, "bin"])
    assert not rebuildable(["bin"]) and not rebuildable(["pyvenv.cfg", "main.py"])


@pytest.mark.parametrize(
    "name",
    [
        ".env",
        ".env.local",
        "prod.env",
        "id_rsa",
        "id_ed25519_sk",
        ".claude.json.backup.17",
        "a.p12",
        "gha-creds-1.json",
    ],
)
def test_credential_files_and_their_temporary_copies_are_left_out(name):
    assert is_credential_file(f"/w/{name}")
    assert is_credential_file(f"/w/{name}.tmp.12.ab3f")


@pytest.mark.parametrize(
    "name", [".env.example", ".env.local.sample", "id_rsa.pub", "env.py", "versions.env", "id_rsa_test.go"]
)
def test_look_alikes_are_kept(name):
    assert not is_credential_file(f"/w/{name}")
    assert not is_credential_file(f"/w/{name}.tmp.12.ab3f")


def test_a_key_is_told_from_a_mention_of_one():
    account = b'{\n "type": "service_account",\n "private_key": "-----BEGIN PRIVATE KEY-----\\nAAAA'
    age = b"# created: today\nAGE-SECRET-KEY-1QQQ"
    for head in (PEM, b"Bag Attributes\n  id: 1\n" + PEM, b"PuTTY-User-Key-File-3: ssh-rsa", age, account):
        assert is_private_key(head)
    for head in (b"", b'KEY = """' + PEM, b"# " + PEM, b"-----BEGIN PUBLIC KEY-----", b"x = " + account):
        assert not is_private_key(head)


def test_files_in_which_git_records_urls():
    for path in (
        ".git/config",
        ".git/modules/a/b/config",
        ".git/FETCH_HEAD",
        ".git/logs/HEAD",
        ".gitmodules",
    ):
        assert is_git_config(f"/w/{path}")
    for path in ("git/config", ".git/index", ".github/config"):
        assert not is_git_config(f"/w/{path}")


def test_git_accepts_a_scrubbed_config():
    config = b"""[remote "a"]
\turl = https://me:hidden@x@example.com/a.git
\tpushurl = https://hidden0123456789abcdefghij@example.com/a.git
[remote "b"]
\turl = ssh://git@example.com/b.git
[url "https://x:hidden@example.com/"]
\tinsteadOf = https://me@example.com/
[http "https://example.com/"]
\textraHeader = AUTHORIZATION: basic \\
hidden
[http] extraheader = hidden
[core]
\tbare = false
"""
    scrubbed = scrub_git_config(config)
    assert b"hidden" not in scrubbed
    assert subprocess.check_output(["git", "config", "-f", "-", "-l"], input=scrubbed).splitlines() == [
        b"remote.a.url=https://example.com/a.git",
        b"remote.a.pushurl=https://example.com/a.git",
        b"remote.b.url=ssh://git@example.com/b.git",
        b"url.https://example.com/.insteadof=https://me@example.com/",
        b"core.bare=false",
    ]
