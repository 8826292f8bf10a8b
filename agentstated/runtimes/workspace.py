"""Which workspace a container belongs to. Nothing that merely came with its image has a say."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal
from urllib.parse import quote

from agentstated.runtimes.container import Workspace
from agentstated.runtimes.labels import ENABLE, PREFIX, WORKSPACE, is_off

GITLAB = "com.gitlab.gitlab-runner."
DEVPOD = "DEVPOD_WORKSPACE_ID"
COMPOSE_PROJECT = "com.docker.compose.project"
COMPOSE_SERVICE = "com.docker.compose.service"
COMPOSE_NUMBER = "com.docker.compose.container-number"
LOCAL_FOLDER = "devcontainer.local_folder"
CONFIG_FILE = "devcontainer.config_file"
CLONED_REPOSITORY = "vsch.local.repository"
CHOOSERS = (PREFIX, GITLAB, DEVPOD, LOCAL_FOLDER, CLONED_REPOSITORY, COMPOSE_NUMBER)

Values = Mapping[str, str]


def own_values(values: Values, image: Values | None) -> dict[str, str]:
    """Those that differ from the image's. If the image is gone, any of them may be its."""
    return {} if image is None else {key: value for key, value in values.items() if image.get(key) != value}


def own_labels(labels: Values, image: Values | None) -> dict[str, str]:
    own = own_values(labels, image)
    if COMPOSE_NUMBER in own:
        # Compose stamps these on the images it builds as well.
        own |= {key: labels[key] for key in (COMPOSE_PROJECT, COMPOSE_SERVICE) if key in labels}
    if is_off(labels.get(ENABLE, "")):
        own[ENABLE] = labels[ENABLE]
    return own


def ignored(values: Values, own: Values) -> list[str]:
    """The names that would have chosen something, had they been the container's own."""
    return sorted(key for key in values if key not in own and key.startswith(CHOOSERS))


def derived(
    origin: Literal["gitlab", "devpod", "devcontainer", "compose", "name", "folder"], *parts: str
) -> Workspace:
    """Parts are escaped, so that no choice of them spells the name of another workspace."""
    return Workspace(":".join([origin, *(quote(os.fsencode(part)) for part in parts)]), origin)


def workspace_of(name: str, labels: Values, env: Values, host_id: str) -> Workspace:
    """`labels` and `env` are the container's own."""
    devcontainer = _devcontainer(labels, env, host_id)
    if chosen := labels.get(WORKSPACE):
        return Workspace(chosen, "label", is_devcontainer=devcontainer is not None)
    if project := labels.get(GITLAB + "project.id"):
        server = labels.get(GITLAB + "job.url", "").partition("://")[2].partition("/")[0]
        return derived("gitlab", server, project, labels.get(GITLAB + "job.ref", ""))
    if devcontainer:
        return replace(devcontainer, is_devcontainer=True)
    compose = [labels.get(key, "") for key in (COMPOSE_PROJECT, COMPOSE_SERVICE, COMPOSE_NUMBER)]
    if all(compose):
        return derived("compose", host_id, *compose)
    return derived("name", host_id, name)


def _devcontainer(labels: Values, env: Values, host_id: str) -> Workspace | None:
    if devpod := env.get(DEVPOD):
        return derived("devpod", host_id, devpod)
    if folder := labels.get(LOCAL_FOLDER):
        config = labels.get(CONFIG_FILE, "")
        real_folder, real_config = _real_checkout(folder, config)
        workspace = derived("devcontainer", host_id, real_folder, real_config)
        # Version 0.1.0 named the workspace after the labels as they were spelt.
        spellings = [(folder, config), (f"{real_folder}/", real_config)]
        names = dict.fromkeys(derived("devcontainer", host_id, *parts).name for parts in spellings)
        return replace(workspace, former=tuple(name for name in names if name != workspace.name))
    if repository := labels.get(CLONED_REPOSITORY):
        volume, folder = (labels.get(f"{CLONED_REPOSITORY}.{key}", "") for key in ("volume", "folder"))
        return derived("devcontainer", host_id, repository, volume, folder)
    return None


def _real_checkout(folder: str, config: str) -> tuple[str, str]:
    """A checkout and its devcontainer.json, each in its one spelling.

    Links inside the checkout are not followed: the container can change those, and so would choose its name.
    """
    real = _real_path(folder)
    if not config.startswith("/"):
        return real, _real_path(config)
    parts = os.path.normpath(config).split("/")
    for depth in range(2, len(parts)):
        if _real_path("/".join(parts[:depth])) == real:
            return real, os.path.join(real, *parts[depth:])
    return real, os.path.normpath(config)


def _real_path(path: str) -> str:
    """The path may be another machine's. What does not exist here is only tidied."""
    if re.match(r"[A-Za-z]:[\\/]", path):
        # Editors on Windows spell the drive in either case.
        return path[0].lower() + path[1:].replace("/", "\\").rstrip("\\")
    return os.path.realpath(path) if path.startswith("/") and "\0" not in path else path
