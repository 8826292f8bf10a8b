"""Every setting and its default. config.example.toml explains them; `config.load` fills them in."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MINUTE, HOUR, DAY = 60, 3600, 86400

# The loader reads these from text such as "4GiB" and "14d".
Bytes = Annotated[int, Meta(ge=0, extra={"unit": "bytes"})]
Seconds = Annotated[float, Meta(ge=0, extra={"unit": "seconds"})]
Count = Annotated[int, Meta(ge=1)]

AccessMode = Literal["auto", "direct", "exec"]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class CaptureSettings(Section, frozen=True):
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    mask_env: tuple[str, ...] = ()
    max_file_size: Bytes = 16 * GIB
    max_session_size: Bytes = 64 * GIB
    max_files: Count = 250_000
    max_sessions: Count = 10_000
    rescan_every: Seconds = MINUTE


class SpoolSettings(Section, frozen=True):
    max_size: Annotated[int, Meta(ge=32 * MIB, extra={"unit": "bytes"})] = 4 * GIB
    min_free: Bytes = 512 * MIB


class RestoreSettings(Section, frozen=True):
    deadline: Seconds = 30
    wait_for_open: Seconds = 3
    on_failure: Literal["stop", "continue"] = "stop"
    devcontainers: bool = True


class S3Settings(Section, frozen=True):
    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None
    addressing_style: Literal["auto", "path", "virtual"] = "auto"
    server_side_encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    kms_key_id: str | None = None
    storage_class: str | None = None


class FolderSettings(Section, frozen=True):
    min_free: Bytes = 512 * MIB


class EncryptionSettings(Section, frozen=True):
    recipients: tuple[str, ...] = ()
    identity_file: str | None = None


class SecretsSettings(Section, frozen=True):
    seal: bool = True
    # `config.load` gives it its default.
    key_file: str | None = None


class RetentionSettings(Section, frozen=True):
    prune_every: Seconds = DAY
    thin_after: Seconds = 30 * DAY
    max_age: Seconds | None = None
    files_max_age: Seconds | None = None
    max_per_workspace: Count | None = None
    max_size: Bytes | None = None
    all_hosts: bool = False


class MetricsSettings(Section, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    address: str = "127.0.0.1"


class Settings(Section, frozen=True, kw_only=True):
    store: str
    state_dir: str
    access: AccessMode = "auto"
    opt_in: bool = False
    only_label: str | None = None
    host_id: str | None = None
    shutdown_deadline: Seconds = 20
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    capture: CaptureSettings = CaptureSettings()
    spool: SpoolSettings = SpoolSettings()
    restore: RestoreSettings = RestoreSettings()
    s3: S3Settings = S3Settings()
    folder: FolderSettings = FolderSettings()
    encryption: EncryptionSettings = EncryptionSettings()
    secrets: SecretsSettings = SecretsSettings()
    retention: RetentionSettings = RetentionSettings()
    metrics: MetricsSettings = MetricsSettings()
