"""What a caller asks of one capture, beyond the settings."""

from msgspec import Struct, field


class CaptureOptions(Struct, frozen=True):
    tags: dict[str, str] = field(default_factory=dict)
    # Seconds. It takes the place of the container's label.
    retain: float | None = None
    # These add to the settings of the same names.
    include: tuple[str, ...] = ()
    mask_env: tuple[str, ...] = ()
    # By name, values to mask that the container's own environment may not show.
    secrets: dict[str, str] = field(default_factory=dict)
    # Take a bind-mounted checkout as if it were the container's own, as `run` and `sync` do.
    everything: bool = False
    # For a folder that stands in for a container: where it is on this host.
    root: str | None = None
    # Take only the sessions in this config directory whose id, project folder or both fit the glob.
    config_dir: str | None = None
    match: str = "*"
    # Leave alone a session whose transcript was last written before this time, or that worked elsewhere.
    written_since_ns: int = 0
    worked_within: str | None = None
