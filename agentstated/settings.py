"""Every setting and its default. config.example.toml explains them; `config.load` fills them in."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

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
    setup: bool = True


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


class StoreSettings(Section, frozen=True):
    """The settings that a tenant has for itself."""

    store: str
    s3: S3Settings
    encryption: EncryptionSettings
    secrets: SecretsSettings
    retention: RetentionSettings


class Tenant(Section, frozen=True):
    # Shell-style patterns, in which `*` also matches a slash.
    workspaces: tuple[str, ...]
    own: StoreSettings


def matches(workspace: str, patterns: Iterable[str]) -> bool:
    # Under an ASCII locale, a name from the command line has its UTF-8 bytes as surrogates.
    name = workspace.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def same_store(first: str, second: str) -> bool:
    return first.rstrip("/") == second.rstrip("/")


class Settings(Section, frozen=True, kw_only=True):
    store: str
    state_dir: str
    access: AccessMode = "auto"
    nri_socket: str | None = None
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
    tenants: tuple[Tenant, ...] = ()
    # These two are not settings. The store that a flag has confined a command to:
    only_store: str | None = None
    # In one store's settings, all the tenants' stores and keys, which capture must leave out as well.
    other_paths: tuple[str, ...] = ()

    def for_workspace(self, name: str) -> "Settings":
        """The settings of the store that a workspace's sessions go to. The first tenant that matches wins."""
        return self._of(next((tenant for tenant in self.tenants if matches(name, tenant.workspaces)), None))

    def every_store(self) -> list["Settings"]:
        """The settings of each store, the default one first."""
        return list({each.store.rstrip("/"): each for each in map(self._of, (None, *self.tenants))}.values())

    def stores(self, workspace: str | None = None) -> list["Settings"]:
        """The settings of each store that a command looks in, given the workspace that it names."""
        if self.only_store:
            return [each for each in self.every_store() if same_store(each.store, self.only_store)]
        return self.every_store() if workspace is None else [self.for_workspace(workspace)]

    def _of(self, tenant: Tenant | None) -> "Settings":
        if not self.tenants:
            return self
        owners: list[Settings | StoreSettings] = [self, *(each.own for each in self.tenants)]
        paths = tuple(path for each in owners for path in (each.store, each.secrets.key_file) if path)
        own = asdict(tenant.own) if tenant else {}
        return replace(self, tenants=(), only_store=None, other_paths=paths, **own)
