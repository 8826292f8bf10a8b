import base64
import json
import random

import pytest

from agentstated.fs.local import LocalFilesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.learning import holds_credentials, learn_file, learn_home
from agentstated.redact.masker import Masker
from tests.redact import labelled

SECRET = "q7Hw2LmZx9Rt4VbN8sKd3PfY"


def hides(secrets, text):
    return secrets.masker.mask(f"<{text}>".encode(), "plain")[0] == f"<{'*' * len(text)}>".encode()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "PORT=8080\nexport DB_PASSWORD={} # ours\nSITE=ordinary-value-12345\n"),
        (".env", 'DATABASE_URL="postgres://app:{}@db/app"\r\n'),
        (".netrc", "machine a.test login bob password {}\n"),
        (".pgpass", "db:5432:*:bob:{}\n"),
        (".npmrc", "//registry.test/:_authToken={}\n"),
        (".git-credentials", "https://bob:{}@git.test\n"),
        (".vault-token", "{}"),
        (".aws/credentials", "[default]\naws_secret_access_key = {}\nkey = ordinary-value-12345\n"),
        (".config/gh/hosts.yml", "git.test:\n    oauth_token: {}\n"),
        (
            ".claude.json",
            '{{"mcpServers":{{"a":{{"env":{{"SITE":"ordinary-value-12345","API_KEY":"{}"}}}}}}}}',
        ),
        (".m2/settings.xml", "<server><password>{}</password></server>"),
        (".ssh/id_work", "-----BEGIN OPENSSH PRIVATE KEY-----\n{0}{0}\n-----END OPENSSH PRIVATE KEY-----\n"),
    ],
)
def test_the_usual_files_under_a_home_are_learned(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text.format(SECRET))
    secrets = KnownSecrets()
    assert learn_home(LocalFilesystem.of_folder(str(tmp_path)), "/", secrets) == {}
    assert hides(secrets, SECRET * max(1, text.count("{0}")))
    assert not hides(secrets, "ordinary-value-12345")


def test_a_registry_login_is_learned_decoded_too(tmp_path):
    auth = base64.b64encode(f"bob:{SECRET}".encode()).decode()
    (tmp_path / "config.json").write_text(json.dumps({"auths": {"registry.test": {"auth": auth}}}))
    learn_file(LocalFilesystem.of_folder(str(tmp_path)), "/config.json", secrets := KnownSecrets())
    assert hides(secrets, SECRET) and hides(secrets, auth)


def test_what_was_pushed_is_not_learned(tmp_path):
    (tmp_path / ".env").write_text(f"A_PASSWORD=localdev123\nB_PASSWORD={SECRET}\n")
    fs, secrets = LocalFilesystem.of_folder(str(tmp_path)), KnownSecrets()
    learn_file(fs, "/.env", secrets, lambda: b"A_PASSWORD=localdev123\n")
    assert hides(secrets, SECRET) and not hides(secrets, "localdev123")


def test_files_to_learn_from_are_known_by_their_paths():
    assert all(
        map(holds_credentials, ["/w/.env.local", "/w/.claude/settings.json", "/w/a.tfvars", "/w/.git/config"])
    )
    assert not any(
        map(holds_credentials, ["/w/.env.example", "/w/settings.json", "/w/.git/index", "/w/env.py"])
    )


def test_there_is_no_cap_on_secrets_and_few_indexes_hold_them():
    rng, secrets = random.Random(1), KnownSecrets()
    values = ["sk-shared-start-" + rng.randbytes(8).hex() for _ in range(5000)]
    for start in range(0, len(values), 250):
        secrets.learn({value.encode(): "MADE_UP" for value in values[start : start + 250]})
        assert hides(secrets, values[start])
    assert not secrets.masker.mask(" ".join(values).encode(), "plain")[0].strip(b"* ")


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("before", range(3))
def test_no_bit_of_a_secret_is_left_in_base64(encode, before):
    one, other = (
        Masker({secret: "KEY"}).mask(encode(b"x" * before + secret + b" and more"), "plain")[0]
        for secret in (b"?>~" + SECRET.encode() + b"A", b"\xff\xfe~" + SECRET.encode() + b"~")
    )
    assert one == other


def test_the_labelled_secrets_are_found():
    found = [
        labelled.is_found(Masker({}), line, secret)
        for _, line, secret in labelled.samples(labelled.TUNING, 6)
    ]
    assert sum(found) >= 0.99 * len(found)
