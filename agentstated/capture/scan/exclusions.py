"""Trees that can be rebuilt, and so are left out of a working directory."""

from collections.abc import Collection

DEPENDENCIES = "dependency or cache folder"

DEPENDENCY_FOLDERS = frozenset(
    {
        *("node_modules", "bower_components", "jspm_packages", ".pnpm-store", ".npm"),
        *(".next", ".nuxt", ".svelte-kit", ".turbo", ".parcel-cache"),
        *("__pycache__", "__pypackages__", "site-packages", ".venv", ".eggs", ".tox", ".nox"),
        *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".pytype"),
        *(".gradle", ".terraform", ".terragrunt-cache", ".dart_tool", ".stack-work", ".zig-cache", ".ccache"),
    }
)
SYSTEM_FOLDERS = frozenset(
    {
        *("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "media", "mnt", "nix", "opt"),
        *("proc", "run", "sbin", "snap", "sys", "tmp", "usr", "var", "lost+found", ".dockerenv"),
    }
)
# The entries that make a folder what it is.
MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})
_VENV_ENTRIES = frozenset(
    {
        *("pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man", "Scripts", "Lib", "Include"),
        *(".gitignore", ".lock", "CACHEDIR.TAG"),
    }
)


def rebuildable(names: Collection[str]) -> str | None:
    """Why a folder with these entries is left out, whatever its own name. None if it is not."""
    if "pyvenv.cfg" in names:
        # `python -m venv .` makes an environment among sources. Its site-packages are left out by name.
        return "virtual environment" if _VENV_ENTRIES.issuperset(names) else None
    if "conda-meta" in names:
        return "conda environment"
    return "cache folder" if "CACHEDIR.TAG" in names else None
