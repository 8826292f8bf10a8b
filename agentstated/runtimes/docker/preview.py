"""A container that has just been created. `inspect` would wait until it has started."""

from agentstated.runtimes.container import Container
from agentstated.runtimes.docker.signals import api
from agentstated.runtimes.workspace import own_labels, workspace_of


def preview(container: str, host_id: str) -> Container | None:
    """Its name and own labels, and the workspace that those alone give it. None if it is gone."""
    with api().calling("describe a container", container) as client:
        for found in client.containers(all=True, filters={"id": container}):
            image = client.inspect_image(found["ImageID"]).get("Config") or {}
            labels = own_labels(found["Labels"] or {}, image.get("Labels") or {})
            name = found["Names"][0].lstrip("/")
            workspace = workspace_of(name, labels, {}, host_id)
            return Container(container, name, workspace, state="created", labels=labels)
    return None
