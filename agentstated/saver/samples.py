"""Replaced by `Sealer.recall`."""

Sample = tuple[str, int, int, str]


class Samples:
    def __init__(self, by_name: dict[str, list[Sample]]) -> None:
        self.by_name = by_name

    def take_new(self) -> dict[str, list[Sample]]:
        return {}
