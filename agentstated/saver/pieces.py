"""One open file into pieces: only what its stored version lacks is packed."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cache, cached_property

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.archive.packer import BLOCK, Packer
from agentstated.archive.records import MAX_PIECE, Entry, Kind, Piece, digest
from agentstated.fs.base import File
from agentstated.redact.credential_files import is_git_config, scrub_git_config
from agentstated.redact.detection import GIT_CREDENTIALS
from agentstated.redact.jsonl import SignedSpans, Span, unsigned
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.literals import Literals
from agentstated.redact.masker import Masker, Style, Window, clip, merge
from agentstated.saver.hidden import CONTEXT, Hidden

# Above this, an append to a log is believed on the evidence of its last bytes, and checked in full later.
TAILED = 64 << 10
_OVERLAP = 4 << 10
# Up to this size, a git config or reflog is rewritten without its credentials. Above it, they are masked.
SCRUBBED = 16 << 20


def tail_start(entry: Entry, reach: int) -> tuple[int, int]:
    """The index and offset of the first piece to compare, for a file that is taken to have only grown."""
    index, offset = len(entry.pieces), entry.size
    while index and entry.size - offset < _OVERLAP + reach:
        index -= 1
        offset -= entry.pieces[index][1]
    return index, offset


class MaskedFile:
    """A file as it is to be stored: masked, and no longer than it was when it was opened."""

    def __init__(
        self,
        file: File,
        path: str,
        style: Style,
        masker: Masker,
        signed: SignedSpans = unsigned,
        hidden: Hidden | None = None,
        spans: Iterable[Span] = (),
        pushed: Callable[[], bytes | None] | None = None,
        head: bytes = b"",
    ) -> None:
        """`hidden` gathers what is masked. `spans` are masked too, and what `pushed` holds is not.

        `head` is the file's start, where the caller has read it already.
        """
        self.size = file.stat.size
        self._file, self._style, self._masker, self._signed = file, style, masker, signed
        self._hidden = Hidden() if hidden is None else hidden
        self._spans, self._pushed = merge(spans) if spans else [], pushed and cache(pushed)
        self._held = (0, b"")
        self._whole = False
        if is_git_config(path):
            if self.size <= SCRUBBED:
                raw = file.read(0, self.size)
                if (scrubbed := scrub_git_config(raw)) != raw:
                    self._hidden.flags.add(GIT_CREDENTIALS)
                self._hold_whole(scrubbed)
            else:
                self._style = "output"
        elif self.size <= (BLOCK if style == "plain" else TAILED):
            self._hold_whole(head if len(head) == self.size else file.read(0, self.size))

    @property
    def step(self) -> int:
        """How much to read between pauses. Text that is full of secrets is slow to mask."""
        return 2 * MAX_PIECE if self._style == "plain" and not self._hidden else BLOCK

    def _hold_whole(self, raw: bytes) -> None:
        data = self._mask(self._masker.scan(raw, self._style, self._signed), 0, 0)
        self._held, self._whole, self.size = (0, data), True, len(data)

    def _mask(self, window: Window, offset: int, margin: int) -> bytes:
        raw, spans = window.raw, window.spans
        if spans and self._pushed and (public := self._pushed()):
            values = Literals(list({raw[start:end] for start, end, _ in spans}))
            known = {value for _, value in values.find(public)}
            window = replace(window, spans=[span for span in spans if raw[span[0] : span[1]] not in known])
        if self._spans:
            more = clip(self._spans, offset, offset + len(raw))
            window = replace(window, spans=merge([*window.spans, *more]))
        return self._hidden.add(window, offset, margin)

    def read(self, offset: int, size: int) -> bytes:
        start, data = self._held
        if not self._whole and not start <= offset <= min(offset + size, self.size) <= start + len(data):
            # Many small pieces share one read.
            start, margin = offset, min(offset, CONTEXT)
            base, length = offset - margin, margin + max(size, BLOCK // 4)
            window = self._masker.scan_range(
                self._file.read, self.size, base, length, self._style, self._signed
            )
            data = self._mask(window, base, margin)
            self._held = (start, data)
        return data[offset - start : offset - start + size]


def masked_view(file: File, path: str, kind: Kind, secrets: KnownSecrets, agent: Agent) -> MaskedFile:
    """For comparing a file with a stored version."""
    return MaskedFile(file, path, agent.style(path, kind), secrets.masker, agent.signed_spans)


class PieceReader:
    """Reads a file a piece at a time. `steps` pauses before each, so that other work can come between."""

    def __init__(self, view: MaskedFile, packer: Packer, previous: Entry | None) -> None:
        self._view, self._packer, self._previous = view, packer, previous
        self.pieces: tuple[Piece, ...] = ()
        self.size = 0
        # Some of the previous version was kept without being read again.
        self.tailed = False

    def steps(self, tail: tuple[int, int] | None) -> Iterator[None]:
        """With `tail`, from `tail_start`, the pieces before it are believed if those after it match."""
        previous = self._previous
        if previous and tail and tail[0] and (yield from self._keep(previous, *tail)):
            self.tailed = True
        elif previous:
            yield from self._keep(previous, 0, 0)
        if self._view.size - self.size <= BLOCK:
            if data := self._view.read(self.size, BLOCK):
                self.pieces += (self._packer.add(data),)
                self.size += len(data)
            return
        added = []
        for data in self._cut():
            yield
            if data:
                added.append(self._packer.add(data))
                self.size += len(data)
        self.pieces += tuple(added)

    def _keep(self, previous: Entry, index: int, offset: int) -> Generator[None, None, bool]:
        """Keep the previous version's pieces up to the first that differs. True if none does."""
        paused = offset
        for key, size in previous.pieces[index:]:
            if not self._packer.holds(key) or digest(self._view.read(offset, size)) != key:
                break
            index, offset = index + 1, offset + size
            if offset - paused >= MAX_PIECE:
                paused = offset
                yield
        self.pieces, self.size = previous.pieces[:index], offset
        return index == len(previous.pieces)

    @cached_property
    def _chunker(self) -> "Callable[[bytes], Iterator[int]]":
        from pyfastcdc import FastCDC

        # An edit resends the piece it falls in, and seldom the next: under 4 MiB together.
        chunker = FastCDC(BLOCK // 2, min_size=BLOCK // 4, max_size=BLOCK * 3 // 2)
        return lambda data: (chunk.length for chunk in chunker.cut_buf(data))

    def _cut(self) -> Iterator[bytes]:
        """The rest of the file, cut where its content says, so that an insertion moves no later cut.

        It gives an empty piece between reads, as a chance to pause.
        """
        offset, data = self.size, b""
        while True:
            step = self._view.step
            more = self._view.read(offset, step)
            offset, data = offset + len(more), data + more
            lengths = list(self._chunker(data)) if data else []
            start = 0
            # The last cut is only the end of what has been read.
            for length in lengths[:-1] if len(more) == step else lengths:
                yield data[start : start + length]
                start += length
            if len(more) < step:
                return
            data = data[start:]
            yield b""
