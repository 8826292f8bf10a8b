"""Fills in the settings: a flag, then the environment, then the TOML file, then the default."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple, get_args, get_origin

import msgspec

from agentstated.errors import UsageError
from agentstated.settings import Section, Settings
from agentstated.units import parse_duration, parse_size

PREFIX = "AGENTSTATED_"
SYSTEM_FILE = "/etc/agentstated/config.toml"
SYSTEM_KEY_FILE = "/var/lib/agentstated/secrets.key"
MACHINE_ID = "/etc/machine-id"
MAX_FILE_SIZE = 1 << 20

_PATHS = ("store", "state_dir", "encryption.identity_file", "secrets.key_file")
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
    if file:
        given |= _from_file(file)
    given |= _from_environment(env)
    given |= {name: _Given(value, "command line") for name, value in overrides.items() if value is not None}

    tree: dict[str, Any] = {}
    for name, item in given.items():
        section, _, key = name.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[key] = _read(name, item, env)
    settings = msgspec.convert(tree, Settings)
    if settings.s3.kms_key_id and settings.s3.server_side_encryption not in ("aws:kms", "aws:kms:dsse"):
        raise UsageError('s3.kms_key_id would be ignored; set s3.server_side_encryption to "aws:kms" as well')
    for name, folder in (("store", settings.store), ("state_dir", settings.state_dir)):
        if f"{settings.secrets.key_file}/".startswith(folder.rstrip("/") + "/"):
            raise UsageError(
                f"secrets.key_file {settings.secrets.key_file} lies in {name}; move it elsewhere"
            )
    return settings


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
        else:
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
        if isinstance(value, dict) and (value or name in _sections()):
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
        raise _unknown(name, given.origin, _closest(name, setting_types(), 0.6))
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
