"""Which workspace a container belongs to. Nothing that merely came with its image has a say."""

import os
from collections.abc import Mapping
from typing import Literal
from urllib.parse import quote

from agentstated.runtimes.container import Workspace

PREFIX = "agentstated."
ENABLE = PREFIX + "enable"
WORKSPACE = PREFIX + "workspace"
GITLAB = "com.gitlab.gitlab-runner."
DEVPOD = "DEVPOD_WORKSPACE_ID"
COMPOSE_PROJECT = "com.docker.compose.project"
COMPOSE_SERVICE = "com.docker.compose.service"
COMPOSE_NUMBER = "com.docker.compose.container-number"
CHOOSERS = (PREFIX, GITLAB, DEVPOD, "devcontainer.local_folder", "vsch.local.repository", COMPOSE_NUMBER)

Values = Mapping[str, str]


def own_values(values: Values, image: Values | None) -> dict[str, str]:
    """Those that differ from the image's. If the image is gone, any of them may be its."""
    return {} if image is None else {key: value for key, value in values.items() if image.get(key) != value}


def own_labels(labels: Values, image: Values | None) -> dict[str, str]:
    own = own_values(labels, image)
    if COMPOSE_NUMBER in own:
        # Compose stamps these on the images it builds as well.
        own |= {key: labels[key] for key in (COMPOSE_PROJECT, COMPOSE_SERVICE) if key in labels}
    if labels.get(ENABLE, "").lower() == "false":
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
    if chosen := labels.get(WORKSPACE):
        return Workspace(chosen, "label")
    if project := labels.get(GITLAB + "project.id"):
        server = labels.get(GITLAB + "job.url", "").partition("://")[2].partition("/")[0]
        return derived("gitlab", server, project, labels.get(GITLAB + "job.ref", ""))
    if devpod := env.get(DEVPOD):
        return derived("devpod", host_id, devpod)
    if folder := labels.get("devcontainer.local_folder"):
        return derived("devcontainer", host_id, folder, labels.get("devcontainer.config_file", ""))
    if repository := labels.get("vsch.local.repository"):
        volume, folder = (labels.get(f"vsch.local.repository.{key}", "") for key in ("volume", "folder"))
        return derived("devcontainer", host_id, repository, volume, folder)
    compose = [labels.get(key, "") for key in (COMPOSE_PROJECT, COMPOSE_SERVICE, COMPOSE_NUMBER)]
    if all(compose):
        return derived("compose", host_id, *compose)
    return derived("name", host_id, name)
