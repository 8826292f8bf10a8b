"""A few quick tries around another store. Outlasting a real outage is the spool's job."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from agentstated.errors import StoreUnavailableError
from agentstated.stores.store import Listed, Store

T = TypeVar("T")

PATIENCE = 3.0
FIRST_WAIT = 0.1
MAX_RETRIES = 5


class RetryingStore(Store):
    def __init__(self, inner: Store, patience: float = PATIENCE) -> None:
        self.url, self.clock = inner.url, inner.clock
        self._inner = inner
        self._patience = patience

    def put(self, key: str, data: bytes) -> None:
        self._persist(lambda: self._inner.put(key, data))

    def put_copy(self, key: str, data: bytes, source: str | None) -> bool:
        return self._persist(lambda: self._inner.put_copy(key, data, source))

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return self._persist(lambda: self._inner.get(key, start, length))

    def objects(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[Listed]:
        return self._resuming(
            lambda last, count: self._inner.objects(
                prefix, after=last.key if last else after, limit=None if limit is None else limit - count
            )
        )

    def folders(self, prefix: str, *, after: str = "") -> Iterator[str]:
        return self._resuming(lambda last, _: self._inner.folders(prefix, after=last or after))

    def delete(self, keys: Sequence[str]) -> None:
        self._persist(lambda: self._inner.delete(keys))

    def _resuming(self, listing: Callable[[T | None, int], Iterator[T]]) -> Iterator[T]:
        """Carry a broken listing on from its last item, so that none is repeated or missed."""
        last: T | None = None
        count = 0
        items = listing(last, count)

        def advance() -> T | None:
            nonlocal items
            try:
                return next(items, None)
            except StoreUnavailableError:
                items = listing(last, count)
                raise

        while (last := self._persist(advance)) is not None:
            count += 1
            yield last

    def _persist(self, request: Callable[[], T]) -> T:
        began = time.monotonic()
        try:
            return request()
        except StoreUnavailableError:
            left = self._patience - (time.monotonic() - began)

        import tenacity

        # The first retry is made whatever is left: a pooled connection that died in silence uses it all.
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StoreUnavailableError),
            wait=tenacity.wait_exponential(FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
            stop=tenacity.stop_before_delay(left) | tenacity.stop_after_attempt(MAX_RETRIES),
            reraise=True,
        )(request)
