"""Fills in the settings: a flag, then the environment, then the TOML file, then the default."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple, get_args, get_origin

import msgspec
from msgspec.structs import replace

from agentstated.errors import TenantError, UsageError
from agentstated.settings import Section, Settings, StoreSettings, Tenant, same_store
from agentstated.units import parse_duration, parse_size

PREFIX = "AGENTSTATED_"
SYSTEM_FILE = "/etc/agentstated/config.toml"
SYSTEM_KEY_FILE = "/var/lib/agentstated/secrets.key"
MACHINE_ID = "/etc/machine-id"
MAX_FILE_SIZE = 1 << 20

_PATHS = ("store", "state_dir", "encryption.identity_file", "secrets.key_file")
# The fields of `Settings` that no single name sets.
_DERIVED = ("tenants", "only_store", "other_paths")
# A tenant inherits each setting that it leaves out, except those that make sense only together.
_NOT_INHERITED_WITH = {
    "encryption": ("encryption.recipients", "encryption.identity_file"),
    "retention": tuple(
        f"retention.{name}" for name in ("max_age", "files_max_age", "max_per_workspace", "max_size")
    ),
    "s3.server_side_encryption": ("s3.kms_key_id",),
}
_S3_URL = r"s3://[A-Za-z0-9][A-Za-z0-9._-]{1,254}(/(?!\.\.?(/|$))[^/\x00-\x1f\x7f]+)*/?"
_ENDPOINT_URL = r"https?://[^/@\s]+(/\S*)?"


class _Given(NamedTuple):
    value: object
    origin: str
    # A relative path starts at the file that gave it, or else at the working directory.
    base: str = ""


def load(
    path: str | None = None,
    overrides: Mapping[str, object] = MappingProxyType({}),
    env: Mapping[str, str] = os.environ,
) -> Settings:
    """`overrides` holds flags by dotted name. One that is None was not given."""
    given = {
        "store": _Given(_user_path(env, "XDG_DATA_HOME", ".local/share") + "/store", "default"),
        "state_dir": _Given(_user_path(env, "XDG_STATE_HOME", ".local/state"), "default"),
    }
    file = find_file(path, env)
    given["secrets.key_file"] = _Given(_default_key_file(file, env), "default")
    given |= _from_file(file) if file else {}
    entries = given.pop("tenants", None)
    given |= _from_environment(env)
    flags = {name: _Given(value, "command line") for name, value in overrides.items() if value is not None}
    named = flags.pop("store", None)
    only_store = str(_read("store", named, env)) if named else None
    tenants = _tenants(entries, given, flags, env) if entries else ()
    if named and only_store and not any(same_store(only_store, tenant.own.store) for tenant in tenants):
        given["store"] = named
    settings = replace(_settings(given | flags, env), tenants=tenants)
    _check_stores(settings)
    return replace(settings, only_store=only_store) if tenants else settings


def _settings(given: Mapping[str, _Given], env: Mapping[str, str]) -> Settings:
    tree: dict[str, Any] = {}
    for name, item in given.items():
        section, _, key = name.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[key] = _read(name, item, env)
    settings = msgspec.convert(tree, Settings)
    if settings.s3.kms_key_id and settings.s3.server_side_encryption not in ("aws:kms", "aws:kms:dsse"):
        origin = given["s3.kms_key_id"].origin
        raise UsageError(
            f's3.kms_key_id would be ignored ({origin}); set s3.server_side_encryption to "aws:kms" as well'
        )
    return settings


def _tenants(
    entries: _Given, inherited: Mapping[str, _Given], flags: Mapping[str, _Given], env: Mapping[str, str]
) -> tuple[Tenant, ...]:
    listed: list[Any] = entries.value if isinstance(entries.value, list) else [entries.value]
    claimed = tuple(pattern for entry in listed for pattern in _patterns(entry))
    tenants: list[Tenant] = []
    try:
        if listed is not entries.value or not all(isinstance(entry, dict) for entry in listed):
            raise UsageError(f"bad value for tenants ({entries.origin}): begin each entry with [[tenants]]")
        for number, entry in enumerate(listed, 1):
            origin = f"[[tenants]] entry {number} in {entries.origin}"
            patterns = _workspaces(entry, origin, [p for tenant in tenants for p in tenant.workspaces])
            own = {name: _Given(value, origin, entries.base) for name, value in _flatten(entry)}
            del own["workspaces"]
            _check_names(own, origin)
            dropped = [name for key in (*entry, *own) for name in _NOT_INHERITED_WITH.get(key, ())]
            kept = {name: item for name, item in inherited.items() if name not in dropped}
            tenants.append(Tenant(patterns, _store_part(_settings({**kept, **own, **flags}, env))))
    except UsageError as error:
        raise TenantError(str(error), claimed) from None
    return tuple(tenants)


def _patterns(entry: object) -> tuple[str, ...]:
    value = entry.get("workspaces") if isinstance(entry, dict) else None
    return tuple(item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))


def _workspaces(entry: dict[str, Any], origin: str, earlier: list[str]) -> tuple[str, ...]:
    """A pattern that cannot match as it was meant to would send its workspaces to another store."""
    patterns = _patterns(entry)
    if not patterns or entry["workspaces"] not in (patterns[0], list(patterns)):
        raise UsageError(f'{origin} needs workspaces: a pattern such as "acme/*", or a list of them')
    for pattern in patterns:
        problem = None
        if not pattern or pattern != pattern.strip() or not pattern.isprintable():
            problem = "is empty, or has a space at an end or an invisible character"
        elif re.search(r"[,{|]|\[[^]]*$|^\^|\$$", pattern):
            problem = "is no shell-style pattern: use *, ? and [...], and a list for several"
        elif any(
            pattern == other or (re.fullmatch(r"[^*?[]*\*+", other) and pattern.startswith(other.rstrip("*")))
            for other in earlier
        ):
            problem = "would never match, since an earlier entry takes all of its workspaces: put it first"
        if problem:
            raise UsageError(f"bad value for workspaces ({origin}): {pattern!r} {problem}")
    return patterns


def _check_names(own: Iterable[str], origin: str) -> None:
    for name in own:
        if name not in setting_types():
            raise _unknown(name, origin, _closest(name, setting_types(), 0.6))
        if name.partition(".")[0] not in StoreSettings.__struct_fields__:
            raise UsageError(f"a tenant cannot have its own {name} ({origin}); set it above the first entry")
    if "store" not in own:
        raise UsageError(f"{origin} needs a store")


def _store_part(settings: Settings) -> StoreSettings:
    return StoreSettings(**{name: getattr(settings, name) for name in StoreSettings.__struct_fields__})


def _check_stores(settings: Settings) -> None:
    """The spool and the caches are kept by a store's address, and a retention policy covers a whole store."""
    claimed = tuple(pattern for tenant in settings.tenants for pattern in tenant.workspaces)
    parts = [_store_part(settings), *(tenant.own for tenant in settings.tenants)]
    by_place: dict[str, StoreSettings] = {}
    for part in parts:
        part = replace(part, store=part.store.rstrip("/") or "/")
        place = os.path.realpath(part.store) if part.store.startswith("/") else part.store
        if by_place.setdefault(place, part) != part:
            raise TenantError(
                f"the store {part.store} is given twice, with different settings: "
                "give each of the [[tenants]] a folder or prefix of its own",
                claimed,
            )
    folders = [*(("store", part.store) for part in parts), ("state_dir", settings.state_dir)]
    for key_file in {part.secrets.key_file for part in parts}:
        for name, folder in folders:
            if f"{key_file}/".startswith(folder.rstrip("/") + "/"):
                raise TenantError(f"secrets.key_file {key_file} lies in {name}; move it elsewhere", claimed)


def _default_key_file(config_file: str | None, env: Mapping[str, str]) -> str:
    """The system service can write only under /var/lib, and root's commands must find the same key."""
    # In a rootless engine's user namespace we are root by name, but do not own the system's folders.
    is_root = os.geteuid() == 0 == os.stat("/").st_uid
    if env.get("XDG_DATA_HOME") == "/var/lib" or (config_file == SYSTEM_FILE and is_root):
        return SYSTEM_KEY_FILE
    return _user_path(env, "XDG_CONFIG_HOME", ".config") + "/secrets.key"


def find_file(path: str | None = None, env: Mapping[str, str] = os.environ) -> str | None:
    """The one TOML file that `load` reads, if there is any."""
    if named := path or env.get(PREFIX + "CONFIG"):
        return _absolute(named, "", env)
    usual = (_user_path(env, "XDG_CONFIG_HOME", ".config") + "/config.toml", SYSTEM_FILE)
    return next(filter(os.path.lexists, usual), None)


def host_id(settings: Settings) -> str:
    """Hashed, since a machine id is meant to stay on its machine."""
    if settings.host_id:
        return settings.host_id
    import hashlib

    try:
        with open(MACHINE_ID, "rb") as file:
            machine = file.read().strip()
    except OSError:
        machine = b""
    return hashlib.sha256(b"agentstated:" + (machine or os.fsencode(os.uname().nodename))).hexdigest()[:12]


def variable(name: str) -> str:
    """The environment variable of a setting."""
    return PREFIX + name.replace(".", "_").upper()


@cache
def setting_types() -> dict[str, Any]:
    """Every setting's type, by dotted name."""
    types: dict[str, Any] = {}
    for field in msgspec.structs.fields(Settings):
        if isinstance(field.default, Section):
            types |= {
                f"{field.name}.{inner.name}": inner.type for inner in msgspec.structs.fields(field.type)
            }
        elif field.name not in _DERIVED:
            types[field.name] = field.type
    return types


def _sections() -> set[str]:
    return {name.partition(".")[0] for name in setting_types() if "." in name}


def _from_file(path: str) -> dict[str, _Given]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_SIZE + 1)
        if len(text) > MAX_FILE_SIZE:
            raise UsageError(f"the config file {path} is over 1 MiB; check that it is the right file")
        document = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}; check its path") from None
    except UnicodeDecodeError:
        raise UsageError(f"the config file {path} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the config file {path} is not valid TOML: {error}") from None
    return {name: _Given(value, path, os.path.dirname(path)) for name, value in _flatten(document)}


def _flatten(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if (
            isinstance(value, dict)
            and name not in ("tenants", "workspaces")
            and (value or name in _sections())
        ):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def _from_environment(env: Mapping[str, str]) -> dict[str, _Given]:
    names = {variable(name): name for name in setting_types()}
    sections = tuple(variable(section + ".") for section in _sections())
    given = {}
    for key, value in env.items():
        if not key.startswith(PREFIX) or key == PREFIX + "CONFIG" or not value:
            continue
        if key in names:
            given[names[key]] = _Given(value, key)
            continue
        # Scripts may use the prefix for their own variables, so only a likely misspelling is refused.
        closest = _closest(key.removeprefix(PREFIX), (name.removeprefix(PREFIX) for name in names), 0.88)
        if closest or key.startswith(sections):
            raise _unknown(key, "environment", closest and PREFIX + closest)
    return given


def _closest(name: str, known: Iterable[str], likeness: float) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(name, list(known), 1, likeness)), None)


def _unknown(name: str, origin: str, closest: str | None) -> UsageError:
    advice = f"did you mean {closest}?" if closest else "config.example.toml lists them all"
    return UsageError(f"unknown setting {name!r} ({origin}); {advice}")


def _read(name: str, given: _Given, env: Mapping[str, str]) -> object:
    if name not in setting_types():
        raise _unknown(name, given.origin, _closest(name, (*setting_types(), "tenants"), 0.6))
    try:
        value = _convert(name, given)
        _check(name, value)
    except ValueError as error:
        raise UsageError(f"bad value for {name} ({given.origin}): {error}") from None
    if name in _PATHS and not (name == "store" and value.startswith("s3://")):
        return _absolute(value, given.base, env)
    return value


def _convert(name: str, given: _Given) -> Any:
    kind, value = setting_types()[name], given.value
    unit = next((part.extra["unit"] for part in _parts(kind) if getattr(part, "extra", None)), None)
    if unit == "bytes" and isinstance(value, str):
        value = parse_size(value)
    elif unit == "seconds":
        # A bare number is seconds, except where days mistaken for seconds would delete something.
        needs_unit = name.startswith("retention.") and (isinstance(value, str) or bool(given.base))
        if needs_unit or (isinstance(value, str) and not value.replace(".", "", 1).isdigit()):
            value = parse_duration(str(value))
    elif get_origin(kind) is tuple and isinstance(value, str) and not given.base:
        value = [item.strip() for item in re.split("[,\n]", value) if item.strip()]
    try:
        return msgspec.convert(value, kind, strict=not isinstance(value, str))
    except msgspec.ValidationError as error:
        choices = [part for part in _parts(kind) if isinstance(part, str)]
        raise ValueError(f"choose one of {', '.join(choices)}" if choices else str(error)) from None


def _parts(kind: Any) -> Iterator[Any]:
    """All that a type is made of, such as its constraints and literal values."""
    for part in get_args(kind):
        yield part
        yield from _parts(part)


def _check(name: str, value: Any) -> None:
    """Refuse what a type alone lets through. No message quotes a URL, which may hold a password."""
    for text in value if isinstance(value, tuple) else (value,):
        if isinstance(text, str) and (not text.strip() or "\0" in text):
            raise ValueError("it is empty or holds a NUL; give it a value or leave it out")
    if value == float("inf"):
        raise ValueError("it must be finite")
    if (
        name == "store"
        and re.match(r"\s*([A-Za-z][\w+.-]*:|s3//)", value)
        and not re.fullmatch(_S3_URL, value)
    ):
        raise ValueError("write s3://BUCKET/PREFIX, or the path of a folder")
    if name == "s3.endpoint_url" and not re.fullmatch(_ENDPOINT_URL, value):
        raise ValueError("write https://HOST or http://HOST:PORT, with no user or password")
    if name == "only_label" and value.startswith("="):
        raise ValueError("write KEY or KEY=VALUE")
    if name == "capture.rescan_every" and not value:
        raise ValueError("it must be more than zero")


def _user_path(env: Mapping[str, str], xdg_variable: str, usual: str) -> str:
    base = env.get(xdg_variable, "")
    return os.path.join(base if os.path.isabs(base) else _absolute("~/" + usual, "", env), "agentstated")


def _absolute(path: str, base: str, env: Mapping[str, str]) -> str:
    if env.get("HOME") and path.partition("/")[0] == "~":
        path = env["HOME"] + path[1:]
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))
