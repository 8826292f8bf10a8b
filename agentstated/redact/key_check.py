"""For `doctor`: whether this host can seal, and can open what the store's recent sessions have sealed."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from agentstated.archive import hints
from agentstated.archive.archive import Archive
from agentstated.archive.parallel import ahead
from agentstated.archive.session import UNREADABLE
from agentstated.errors import NotFoundError
from agentstated.redact.keyring import Keyring
from agentstated.settings import Settings

_HINTS, _SESSIONS = 1000, 30


def check_seals(settings: Settings) -> tuple[Literal["ok", "warning"], str]:
    """It makes no key. Raises `Error` if the key file or the store cannot be read."""
    keyring, archive, path = (
        Keyring.from_settings(settings),
        Archive.from_settings(settings),
        settings.secrets.key_file,
    )

    def is_shut(session_id: str) -> bool:
        with suppress(*UNREADABLE, NotFoundError):
            session = archive.session(session_id)
            files = session.state(session.branch().head).files.values()
            boxes = {seal.key: seal.box for entry in files for seal in entry.seals if seal.box}
            return any(keyring.open(box) is None for box in boxes.values())
        return False

    recent = list(
        islice(dict.fromkeys(h.session for h in hints.recent(archive.store, limit=_HINTS)), _SESSIONS)
    )
    if shut := [session for session, found in zip(recent, ahead(is_shut, recent), strict=True) if found]:
        return "warning", (
            f"{len(shut)} of the {len(recent)} newest sessions, such as {shut[0]}, hold seals that this host "
            "cannot open, so a restore here leaves their secrets masked; to share the key, add the lines of "
            f"secrets.key_file on the host that captured them to {path}"
        )
    if not settings.secrets.seal:
        return "ok", "secrets.seal is off: masks cannot be undone"
    if archive.codec.recipients or not path:
        return "ok", "masked bytes are sealed to the encryption keys"
    if os.path.exists(path):
        if os.stat(path).st_mode & 0o007:
            return "warning", f"other users can read the key for seals; run `chmod 600 {path}`"
        return "ok", f"masked bytes are sealed to the key in {path}"
    nearest = next(folder for folder in Path(path).parents if os.path.exists(folder))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        return "warning", f"{path} cannot be made, so masks cannot be undone; choose another secrets.key_file"
    return "ok", f"the key for seals will be made at first use, in {path}"
