"""Trees that can be rebuilt, and so are left out of a working directory."""

from collections.abc import Collection

from agentstated.redact.credential_files import (
    CREDENTIAL_FILE,
    CREDENTIAL_FOLDER,
    is_credential_file,
    is_credential_folder,
)

DEPENDENCIES = "dependency or cache folder"

SKIPPED_FOLDERS = frozenset(
    {
        *("node_modules", "bower_components", "jspm_packages", ".pnpm-store", ".npm"),
        *(".next", ".nuxt", ".svelte-kit", ".turbo", ".parcel-cache"),
        *("__pycache__", "__pypackages__", "site-packages", ".venv", ".eggs", ".tox", ".nox"),
        *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".pytype"),
        *(".gradle", ".terraform", ".terragrunt-cache", ".dart_tool", ".stack-work", ".zig-cache", ".ccache"),
    }
)

_MARKERS = {
    "pyvenv.cfg": "virtual environment",
    "conda-meta": "conda environment",
    "CACHEDIR.TAG": "cache folder",
}


def folder_exclusion(path: str, names: Collection[str]) -> str | None:
    """Why the folder at `path`, which holds the entries `names`, is left out; None if it is not."""
    name = path.rpartition("/")[2]
    if name in SKIPPED_FOLDERS:
        return DEPENDENCIES
    if is_credential_folder(path):
        return CREDENTIAL_FOLDER
    return next((reason for marker, reason in _MARKERS.items() if marker in names), None)


def file_exclusion(path: str) -> str | None:
    return CREDENTIAL_FILE if is_credential_file(path) else None
