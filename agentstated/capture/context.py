"""What all the sessions of one container share."""

from agentstated.agents.claude.discovery import Discovery
from agentstated.capture.options import CaptureOptions
from agentstated.capture.scope import Scope
from agentstated.logs import log
from agentstated.paths import within
from agentstated.redact.credential_files import credential
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.runtimes.access import Access
from agentstated.spool.destination import Destination
from agentstated.state.ledger import Ledgers
from agentstated.units import UnitError, parse_duration

RETAIN_LABEL = "agentstated.retain"


def run_name(container: str, started_ns: int) -> str:
    """One run of a container, from a start to its end."""
    return f"{container[:12]}@{started_ns // 1_000_000}"


class ContainerContext:
    def __init__(self, pipeline: Destination, access: Access, options: CaptureOptions) -> None:
        container = access.container
        self.pipeline, self.access, self.options = pipeline, access, options
        self.ledgers = Ledgers(pipeline.ledgers, container.id)
        self.vault = KnownSecrets({*pipeline.settings.capture.mask_env, *options.mask_env})
        self.vault.learn_tokens(options.secrets)
        self.discovery = Discovery(access, self.vault, options, self.ledgers.sessions())
        self.run = run_name(container.id, container.started_ns)
        self.ended = False
        # Everything is to be stored now, so nothing may be put off.
        self.settling = False
        # A log of up to this size is compared in full, though it seems only to have grown.
        self.compared_up_to = 0.0
        self._labelled: float | None = None
        if label := container.labels.get(RETAIN_LABEL):
            try:
                self._labelled = parse_duration(label)
            except UnitError as error:
                log().warning(f"ignoring {RETAIN_LABEL}", container=container.name, cause=str(error))

    @property
    def retain(self) -> float | None:
        return self._labelled if self.options.retain is None else self.options.retain

    def deleted_before(self, scope: Scope, *, touched: bool) -> list[str]:
        """What the agent deleted from its working directory before we first looked."""
        container, work, checkout = self.access.container, scope.layout.anchors.get("work"), scope.checkout
        if not work or work in scope.homes:
            return []
        if container.created_ns and not container.mount_of(work):
            # Asking Docker is slow, and a deletion changes its folder's ctime.
            gone = self.access.deleted_from_image() if touched else []
        else:
            gone = checkout.missing() if checkout else []
        return [path for path in gone if within(path, work) and path != work and not credential(path)]
