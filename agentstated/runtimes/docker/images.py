"""The labels and variables that an image gives its containers.

With the containerd image store, a rebuild under the same tag drops the record of an image that is still in
use. Without it, no label could be told from the image's, so a copy is kept for as long as it has containers.
"""

import json
import os
import tempfile
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from agentstated.errors import NotFoundError
from agentstated.logs import log
from agentstated.runtimes.docker.client import Api
from agentstated.runtimes.docker.inspect import Json
from agentstated.runtimes.workspace import CHOOSERS


class ImageConfigs:
    def __init__(self, api: Api, folder: Path | None) -> None:
        self._api, self._folder = api, folder
        self._ask = lru_cache(256)(self._inspect)

    def get(self, image: str) -> Json | None:
        """None if neither the engine nor this host remembers it."""
        copy = self._folder and self._folder / _name(image)
        if copy:
            with suppress(OSError, ValueError):
                return dict(json.loads(copy.read_bytes()))
        try:
            config = self._ask(image)
        except NotFoundError:
            return None
        if copy and copy.parent.parent.is_dir():
            try:
                copy.parent.mkdir(0o700, exist_ok=True)
                handle, temporary = tempfile.mkstemp(dir=copy.parent)
                with open(handle, "w") as file:
                    json.dump(config, file)
                os.replace(temporary, copy)
            except OSError as error:
                log().debug("cannot keep an image's labels", cause=str(error))
        return config

    def keep_only(self, images: Collection[str]) -> None:
        used = set(map(_name, images))
        with suppress(OSError):
            for copy in self._folder.iterdir() if self._folder else ():
                if copy.name not in used:
                    copy.unlink()

    def _inspect(self, image: str) -> Json:
        with self._api.calling("describe an image", image) as client:
            config = client.inspect_image(image).get("Config") or {}
        # The other variables choose nothing, and may be secrets.
        env = [entry for entry in config.get("Env") or () if entry.startswith(CHOOSERS)]
        return {"Labels": config.get("Labels") or {}, "Env": env}


def _name(image: str) -> str:
    return "".join(filter(str.isalnum, image.rpartition(":")[2]))
