"""What the sessions of one `SessionStore` share. Safe to use from any thread."""

import os
import threading

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.redact.env import live_secrets
from agentstated.redact.keyring import Keyring
from agentstated.sdk.keys import Key
from agentstated.sdk.reader import SessionReader
from agentstated.settings import Settings


class StoreContext:
    def __init__(self, settings: Settings, workspace: str | None) -> None:
        self.settings, self.workspace = settings, workspace
        self.archive = Archive.from_settings(settings)
        self.keyring = Keyring.from_settings(settings)
        self.host = config.host_id(settings)
        self._environment: dict[str, str] = {}
        self._secrets: dict[bytes, str] = {}
        self._lock = threading.Lock()

    def reader(self, key: Key) -> SessionReader:
        return SessionReader(self.archive.session(key.session), key.project, self.workspace, self.keyring)

    def secrets(self) -> dict[bytes, str]:
        """Every credential that this process's environment has been seen to hold, with its variable."""
        with self._lock:
            if (environment := os.environ.copy()) != self._environment:
                self._environment = environment
                self._secrets = {**live_secrets(environment, self.settings.capture.mask_env), **self._secrets}
            return self._secrets
