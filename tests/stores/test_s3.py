"""S3 on the wire: what is sent, and what each failure becomes."""

import json
import subprocess
import sys

import pytest

from agentstated.errors import MissingObjectError, StoreError, StoreUnavailableError, UsageError
from agentstated.settings import S3Settings
from agentstated.stores import s3 as s3_module
from agentstated.stores.retrying import RetryingStore
from agentstated.stores.s3 import S3Store
from agentstated.stores.s3_client import Clients
from tests.rig.servers import ACCESS_KEY, SECRET_KEY

PASSING_FAULTS = [500, 503, 429, "reset", "lost"]


def failure_of(use):
    with pytest.raises(StoreError) as caught:
        use()
    message = str(caught.value)
    assert message.isprintable()
    assert not any(secret in message for secret in (ACCESS_KEY, SECRET_KEY, "hunter2"))
    return caught.value


def uses(store):
    return (
        lambda: store.put("k", b"x"),
        lambda: store.get("k"),
        lambda: list(store.objects("")),
        lambda: list(store.folders("")),
        lambda: store.delete(["k"]),
    )


def assert_refused(store, saying):
    for use in uses(store):
        error = failure_of(use)
        assert not isinstance(error, StoreUnavailableError | MissingObjectError), error
        assert saying in str(error)


@pytest.fixture
def no_keys_in_the_environment(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_opening_a_store_does_not_import_botocore():
    script = (
        "import sys; from agentstated import config; from agentstated.stores.factory import open_store;"
        "open_store(config.load(overrides={'store': 's3://bucket'}));"
        "print({'botocore', 'tenacity'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_put_is_one_lean_request(wire, size):
    S3Store(wire.url).put("k", bytes(size))

    (request,) = wire.requests
    assert (request.method, request.key, request.size) == ("PUT", "state/k", size)
    assert request.headers["X-Amz-Content-SHA256"] == "UNSIGNED-PAYLOAD"
    assert "SignedHeaders=content-md5;" in request.headers["Authorization"]
    assert not [name for name in request.headers if name == "Expect" or "checksum" in name.lower()]
    assert request.sent - size < 800


def test_encryption_and_storage_class_pass_through(moto):
    settings = S3Settings(server_side_encryption="aws:kms", kms_key_id="mine", storage_class="STANDARD_IA")
    S3Store(moto.url, settings).put("k", b"x")

    head = moto.client.head_object(Bucket=moto.name, Key="state/k")
    assert (head["ServerSideEncryption"], head["StorageClass"]) == ("aws:kms", "STANDARD_IA")
    assert head["SSEKMSKeyId"] == "mine"


def test_a_prefix_does_not_see_its_neighbours(s3):
    S3Store(s3.url + "2").put("k", b"")
    assert list(S3Store(s3.url + "/").objects("")) == []
    assert [item.key for item in S3Store(f"s3://{s3.name}").objects("")] == ["state2/k"]


def test_a_missing_bucket(s3):
    assert_refused(S3Store("s3://no-such-bucket/p"), "bucket does not exist")


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials(minio_server, s3, monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2")
    assert_refused(S3Store(s3.url), "rejected the credentials")


def test_absent_credentials(s3, no_keys_in_the_environment):
    assert_refused(S3Store(s3.url), "AWS_ACCESS_KEY_ID")


def test_an_unknown_profile(s3):
    assert_refused(S3Store(s3.url, S3Settings(profile="nobody")), "nobody")


def test_a_malformed_endpoint(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "hunter2")
    assert_refused(S3Store(s3.url), "AWS_ENDPOINT_URL")


@pytest.mark.parametrize("command", ["sh -c 'echo hunter2 >&2; exit 1'", "echo hunter2", "/no/such/program"])
def test_a_broken_credential_process(s3, no_keys_in_the_environment, tmp_path, monkeypatch, command):
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert "credential" in str(failure_of(lambda: S3Store(s3.url).get("k")))


@pytest.mark.parametrize(
    ("status", "code", "saying"),
    [
        (400, "ExpiredToken", "expired"),
        (403, "AccessDenied", "denied"),
        (403, "RequestTimeTooSkewed", "clock"),
        (403, "InvalidObjectState", "Glacier"),
    ],
)
def test_refusals_are_explained(wire, status, code, saying):
    wire.fail(status, None, code=code)
    assert_refused(wire.store(), saying)


@pytest.mark.parametrize("source", ["file", "process"])
def test_rotated_credentials_are_picked_up(wire, no_keys_in_the_environment, tmp_path, monkeypatch, source):
    def rotate_to(key):
        (tmp_path / "keys").write_text(
            json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET_KEY})
        )
        static = f"aws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}"
        lines = static if source == "file" else f"credential_process = cat {tmp_path}/keys"
        (tmp_path / "credentials").write_text(f"[default]\n{lines}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    store = wire.store()
    rotate_to("OLD")
    wire.fail(200, body=b"<ListBucketResult/>")
    assert list(store.objects("")) == []

    rotate_to(ACCESS_KEY)
    wire.fail(400, code="ExpiredToken")
    store.put("k", b"x")

    used = [r.headers["Authorization"].split("=")[1].split("/")[0] for r in wire.seen("PUT")]
    assert used == ["OLD", ACCESS_KEY]


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_is_unavailability_and_is_retried(wire, fault):
    plain = S3Store(wire.url)
    for once, persistent in zip(uses(plain), uses(RetryingStore(plain)), strict=True):
        wire.clear()
        wire.fail(fault, 2)
        assert isinstance(failure_of(once), StoreUnavailableError)
        persistent()
        assert len(wire.requests) == 3


def test_a_truncated_answer_is_never_taken_for_the_whole(wire):
    store = S3Store(wire.url)
    store.put("k", bytes(1000))
    wire.fail("truncate", None)
    for use in uses(store)[1:4]:
        assert isinstance(failure_of(use), StoreUnavailableError)


def test_a_put_that_lands_unanswered_is_not_acknowledged(wire, s3, until):
    wire.fail("hang")
    error = failure_of(lambda: S3Store(wire.url, timeout=0.3).put("k", b"x"))

    assert isinstance(error, StoreUnavailableError)
    assert "did not answer" in str(error)
    assert until(s3.keys) == ["state/k"]


def test_an_outage_is_reported_and_then_forgotten(wire):
    store = RetryingStore(S3Store(wire.url), patience=0.3)
    store.put("k", b"x")
    wire.down()
    error = failure_of(lambda: store.get("k"))
    wire.up()

    assert isinstance(error, StoreUnavailableError)
    assert f"{wire.endpoint.removeprefix('http://')} is unreachable" in str(error)
    assert store.get("k") == b"x"


def test_a_web_page_is_neither_an_acknowledgement_nor_an_empty_listing(wire):
    wire.fail(200, None, body=b"<html>Welcome</html>")
    put, _, objects, folders, _ = uses(S3Store(wire.url))
    for use in (put, objects, folders):
        assert "not S3's" in str(failure_of(use))


def test_a_broken_listing_carries_on_where_it_stopped(wire, monkeypatch):
    monkeypatch.setattr(s3_module, "PAGE", 2)
    store = wire.store()
    for name in "abcdef":
        store.put(f"{name}/k", b"")

    wire.fail(503, 2, skip=1)
    assert [item.key[0] for item in store.objects("", limit=5)] == list("abcde")
    wire.fail("reset", skip=1)
    assert [folder[0] for folder in store.folders("")] == list("abcdef")


def test_deletes_go_one_by_one_where_batches_are_unknown(wire, s3):
    store = wire.store()
    store.put("a", b"")
    wire.fail(501, method="POST")
    store.delete(["a", "b"])
    assert s3.keys() == []


def test_a_delete_that_is_denied_inside_a_batch_is_an_error(wire):
    denied = b"<DeleteResult><Error><Key>state/k</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    wire.fail(200, None, body=denied)
    assert "denied" in str(failure_of(lambda: wire.store().delete(["k"])))


def test_a_batch_delete_carries_md5_and_no_other_checksum(wire):
    wire.store().delete(["k"])
    (request,) = wire.requests
    assert [name for name in request.headers if "md5" in name.lower() or "checksum" in name.lower()] == [
        "Content-MD5"
    ]


def test_boto3_still_calls_the_handlers_that_spare_it_work(s3):
    S3Store(s3.url).put("k", b"x")
    client = Clients(S3Settings(), 5).get(bulk=False)

    listing = client.list_objects_v2(Bucket=s3.name)
    assert "Contents" not in listing
    (item,) = s3.client.list_objects_v2(Bucket=s3.name)["Contents"]
    assert listing["Page"].objects == [(item["Key"], item["Size"], item["LastModified"].timestamp())]
    assert "LastModified" not in client.get_object(Bucket=s3.name, Key="state/k")


def test_a_directory_bucket_is_refused_by_its_name():
    with pytest.raises(UsageError, match="directory bucket"):
        S3Store("s3://agents--usw2-az1--x-s3/state")


@pytest.mark.parametrize("asked_for", [True, False])
def test_a_delete_erases_old_versions_only_where_nobody_asked_for_them(asked_for, moto, monkeypatch):
    if not asked_for:
        monkeypatch.setattr(s3_module, "ALWAYS_VERSIONED", "127.0.0.1")
    moto.client.put_bucket_versioning(Bucket=moto.name, VersioningConfiguration={"Status": "Enabled"})
    store = S3Store(moto.url)
    for key in ("a/1", "a/1", "a/10", "a/2", "b/1"):
        store.put(key, b"x")
    moto.client.delete_object(Bucket=moto.name, Key="state/a/2")
    store.delete(["b/1", "a/1", "a/2", "a/absent"])

    assert [item.key for item in store.objects("")] == ["a/10"]
    left = moto.client.list_object_versions(Bucket=moto.name)
    assert (len(left["Versions"]), "DeleteMarkers" in left) == ((5, True) if asked_for else (1, False))
