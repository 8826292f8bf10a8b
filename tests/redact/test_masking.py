import json
import random

import pytest

from agentstated.agents.claude.thinking import signed_spans
from agentstated.redact.env import live_secrets
from agentstated.redact.masker import Masker

SECRET = b"n0t-a-Real-s3cret-Value-42"
QUOTED = 'pa"ss\\w\u00f6rd\nline-two-77\\'
MASKER = Masker({SECRET: "KEY", b"Value-42-overlaps-9": "NEXT", QUOTED.encode(): "ODD", b"73519264": "PIN"})
STYLES = ("plain", "output", "transcript")
FILL = "Ab1Cd2Ef3G" * 10
GITHUB = "ghp_" + FILL[:36]
KEY_ID = "AKIA" + FILL[:16].upper()
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{FILL[:64]}\n{FILL[:64]}\nQm9i==\n-----END RSA PRIVATE KEY-----\n"


def stars(value):
    return b"*" * len(value)


def entry(*blocks):
    return json.dumps({"message": {"content": list(blocks)}}, ensure_ascii=False).encode() + b"\n"


def thinking(text):
    return {"type": "thinking", "thinking": text, "signature": "c2ln"}


def ranged(data, style, cuts):
    def read(offset, length):
        assert 0 <= offset <= offset + length <= len(data)
        return data[offset : offset + length]

    ranges = zip([0, *cuts], [*cuts, len(data)], strict=True)
    parts = [MASKER.read(read, len(data), start, end - start, style, signed_spans) for start, end in ranges]
    return b"".join(part for part, _ in parts), frozenset().union(*(names for _, names in parts))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", "/" + FILL[:20] + "/" + FILL[:18]),
        ("GITHUB_TOKEN", GITHUB),
        ("PGPASSWORD", "hunter2!x"),
        ("apiKey", "0123456789abcdef" * 2),
        ("BACKUP_PASSPHRASE", "correct horse battery staple"),
        ("SLACK_WEBHOOK_URL", "https://example.com/services/" + FILL[:24]),
    ],
)
def test_credentials_are_recognised(name, value):
    assert live_secrets({name: value}) == {value.encode(): name}


def test_ordinary_variables_are_not_credentials():
    env = {
        "GPG_KEY": "0123456789ABCDEF0123456789ABCDEF01234567",
        "SSH_AUTH_SOCK": "/tmp/ssh-Xy12/agent.1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_THINKING_TOKENS": "31999",
        "GIT_AUTHOR_NAME": "Continuous Integration 2",
        "KEYBOARD_LAYOUT": "us-intl-altgr-1",
        "POSTGRES_PASSWORD": "postgres",
        "SECRET_KEY": "development",
        "GOOGLE_APPLICATION_CREDENTIALS": "/run/secrets/account1",
        "TOKEN_URL": "https://example.com/oauth2/token",
        "DATABASE_URL": "postgres://postgres:postgres@db/app",
        "PWD": "/w/Project1",
    }
    assert live_secrets(env) == {}


def test_url_passwords_and_named_variables_count():
    env = {"DB": "postgres://app:p%40ss-w0rd@db/app", "MINE": "simple", "TINY": "abc"}
    assert live_secrets(env, ["MINE", "TINY"]) == {
        b"p%40ss-w0rd": "DB",
        b"p@ss-w0rd": "DB",
        b"simple": "MINE",
    }


@pytest.mark.parametrize("style", STYLES)
def test_overlapping_secrets_are_covered_and_clean_data_is_untouched(style):
    both = SECRET + b"-overlaps-9"
    assert MASKER.mask(b"a " + both + b" z", style, signed_spans) == (
        b"a " + stars(both) + b" z",
        {"KEY"},
    )
    clean = b"task-list of a risk-free sk-learn run\n" * 9
    assert MASKER.mask(clean, style, signed_spans)[0] is clean


@pytest.mark.parametrize(
    "token", [GITHUB, KEY_ID, "sk-ant-api03-" + FILL, "sk-" + FILL[:48], "AIza" + FILL[:35]]
)
def test_token_shapes_are_masked_except_in_plain_files(token):
    data = entry(f"first\n{token}\n")
    assert MASKER.mask(data, "plain")[0] is data
    assert MASKER.mask(data, "transcript", signed_spans)[0] == data.replace(token.encode(), stars(token))


@pytest.mark.parametrize("text", [PEM, "".join(f"  {n}\t{line}\n" for n, line in enumerate(PEM.split("\n")))])
def test_private_key_bodies_are_masked(text):
    for data in (text.encode(), entry(text), entry(json.dumps(text))):
        expected = data.replace(FILL[:64].encode(), b"*" * 64).replace(b"Qm9i==", b"*" * 6)
        assert MASKER.mask(data, "transcript", signed_spans) == (expected, {"private-key"})


def test_base64_is_not_taken_for_a_token():
    data = entry({"type": "image", "data": f"iVBOR/{KEY_ID}+x3mAIza{FILL}/eyJhbGciOi{FILL}"})
    assert MASKER.mask(data, "transcript", signed_spans)[0] is data


def test_signed_thinking_is_flagged_and_kept():
    secret = SECRET.decode()
    data = entry(thinking(secret), secret)
    assert MASKER.mask(data, "transcript", signed_spans) == (
        entry(thinking(secret), "*" * 26),
        {"KEY", "thinking:KEY"},
    )


def test_a_range_of_a_long_signed_line_is_kept():
    data = b"{}\n" + entry(thinking("x" * 200_000 + SECRET.decode() + "y" * 200_000))
    assert ranged(data, "transcript", [199_000, 201_000]) == (data, {"thinking:KEY"})


def test_a_torn_secret_is_masked_unless_only_its_public_start_is_there():
    assert MASKER.mask(b"a " + SECRET[:12], "plain")[0] == b"a " + b"*" * 12
    assert MASKER.mask(b"a " + SECRET[:11], "plain")[1] == set()
    assert MASKER.mask(b"a " + GITHUB[:12].encode(), "output")[0] == b"a " + b"*" * 12
    hook = Masker({b"https://example.com/" + SECRET: "HOOK"})
    assert hook.mask(b"see https://example.com/", "plain")[1] == set()
    assert hook.mask(b"see https://example.com/" + SECRET[:12], "plain")[1] == {"HOOK"}


def test_a_file_that_shrank_gives_a_short_read():
    data = b"a " + SECRET + b" z"
    assert (
        MASKER.read(lambda at, n: data[at : at + n], 999, 4, 500, "transcript", signed_spans)[0]
        == b"*" * 24 + b" z"
    )


def test_text():
    assert MASKER.text(f"\u00e9 {GITHUB}") == "\u00e9 " + "*" * 40
    assert MASKER.text("name\udcff") == "name\udcff"


def random_transcript(rng):
    secret = SECRET.decode()
    pieces = [secret, secret[1:], secret[:14], QUOTED, GITHUB, KEY_ID, PEM, PEM[:70], "73519264", FILL, "sk-"]
    pieces += ["\\", "\n", '"', " ", "\x07", "x" * 9000]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    blocks = [text, lambda: thinking(text()), lambda: json.dumps(text()), lambda: 1735192640]
    return b"".join(entry(*(block() for block in rng.choices(blocks, k=3))) for _ in range(3))


@pytest.mark.parametrize("style", STYLES)
def test_masking_is_idempotent_and_the_same_in_ranges(style):
    rng = random.Random(style)
    for _ in range(200):
        data = random_transcript(rng)
        data = data[: rng.choice([len(data), rng.randrange(len(data))])]
        masked, _ = MASKER.mask(data, style, signed_spans)
        assert len(masked) == len(data)
        assert MASKER.mask(masked, style, signed_spans)[0] == masked
        assert ranged(data, style, sorted(rng.choices(range(len(data) + 1), k=8)))[0] == masked


@pytest.mark.parametrize("style", STYLES)
def test_an_append_changes_nothing_beyond_reach(style):
    rng = random.Random(style)
    for _ in range(200):
        data = random_transcript(rng).replace(b"c2ln", b"")
        cut = rng.randrange(len(data))
        settled = max(0, cut - MASKER.reach(style))
        assert (
            MASKER.mask(data[:cut], style)[0][:settled] == MASKER.mask(data, style, signed_spans)[0][:settled]
        )


def test_transcript_lines_stay_json_and_lose_their_secrets():
    rng = random.Random(1)
    for _ in range(200):
        data = random_transcript(rng)
        for line, masked in zip(
            data.splitlines(), MASKER.mask(data, "transcript", signed_spans)[0].splitlines(), strict=True
        ):
            blocks = (json.loads(text)["message"]["content"] for text in (line, masked))
            for before, after in zip(*blocks, strict=True):
                if isinstance(before, str):
                    assert not any(
                        secret in after for secret in (SECRET.decode(), QUOTED, GITHUB, "73519264")
                    )
                else:
                    assert after == before


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("2\tDATABASE_PASSWORD={}", "hunter2!x"),
        ('export APP_SECRET="{}"', FILL[:20]),
        ("SIGNING_KEY='{}'", FILL * 3),
        ("//example.com/:_authToken={}", FILL[:24]),
        ("aws_secret_access_key = {}", FILL[:40]),
        ("origin\thttps://bob:{}@example.com/x.git", FILL[:10]),
    ],
)
def test_a_printed_credential_file_is_masked_in_a_transcript(line, secret):
    data, masked = (entry(f"A=1\n{line.format(value)}\nB=2") for value in (secret, "*" * len(secret)))
    assert MASKER.mask(data, "transcript", signed_spans)[0] == masked
    assert all(ranged(data, "transcript", [cut])[0] == masked for cut in range(len(data)))
    assert MASKER.mask(masked, "transcript", signed_spans) == (masked, frozenset())
    assert MASKER.mask(data, "plain")[0] == data


def test_code_that_only_refers_to_a_secret_is_left_alone():
    data = entry(
        "API_KEY=process.env.ANTHROPIC_API_KEY TOKEN=${S3_TOKEN_OF_OURS} CACHE_KEY=build-2f9c1e7a44",
        "SSH_KEY=~/.ssh/id_ed25519 PASSWORD=changeme postgres://u:${PW1234567}@db http://host:80801234/a@b",
    )
    assert MASKER.mask(data, "transcript", signed_spans) == (data, frozenset())


@pytest.mark.parametrize(
    "code",
    [
        "tokenData := &v2TokenData{",
        "Password   *v3AuthPassword `json`",
        'append(s, "Tokens: "+fmt.Sprintf("%v", t))',
        "use Password::Argon2Hasher",
        "login(password: String!): User",
        "htpasswd -nbBC10 /etc/nginx/passwords user123",
        "such as AKIAIOSFODNN7EXAMPLE",
        "napi_create_threadsafe_function(env) csa_certificate_signing_authority",
    ],
)
def test_types_pointers_and_arguments_are_no_secrets(code):
    assert MASKER.mask(entry(code), "transcript")[1] == frozenset()


@pytest.mark.parametrize("prefix", ["vcp_", "rnd_", "napi_", "sha256~", "dckr_oat_", "wandb_v1_"])
def test_a_prefix_with_a_generated_body_is_a_token(prefix):
    token = prefix + "q7Hw2LmZx9Rt4VbN8sKd3PfY6cJgZb5Tn1Xc"
    assert MASKER.mask(entry(f"got {token} back"), "transcript")[0] == entry(f"got {'*' * len(token)} back")
