"""An NRI plugin's connection. It carries two ttrpc channels: one to serve on, and one to call on."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from agentstated.errors import EngineError
from agentstated.runtimes.nri.messages import decode, encode

PLUGIN, RUNTIME = 1, 2
REQUEST, RESPONSE = 1, 2
# A chunk of one channel's byte stream begins with the channel and its length.
CHUNK = struct.Struct(">II")
# A ttrpc message begins with its length, its stream, its type and flags.
HEADER = struct.Struct(">IIBB")
# ttrpc's own limit.
LONGEST = 4 << 20
_UNIMPLEMENTED = 12
_SERVICE = b"nri.pkg.api.v1alpha1.Runtime"
# Plugins are called in the order of their indexes.
_NAME, _INDEX = b"agentstated", b"90"


class Message(NamedTuple):
    channel: int
    stream: int
    type: int
    data: bytes


def frame(message: Message) -> bytes:
    body = HEADER.pack(len(message.data), message.stream, message.type, 0) + message.data
    return CHUNK.pack(message.channel, len(body)) + body


def read_messages(read: Callable[[int], bytes]) -> Iterator[Message]:
    """`read` gives fewer bytes than asked for only at the end. This never ends but by an `EngineError`."""

    def exactly(size: int) -> bytes:
        if len(data := read(size)) < size:
            raise EngineError("the NRI connection was closed")
        return data

    pending = {PLUGIN: bytearray(), RUNTIME: bytearray()}
    while True:
        channel, size = CHUNK.unpack(exactly(CHUNK.size))
        if channel not in pending or size > HEADER.size + LONGEST:
            raise EngineError("what the NRI socket sends is not NRI: check nri_socket")
        (buffer := pending[channel]).extend(exactly(size))
        while len(buffer) >= HEADER.size:
            length, stream, kind, _ = HEADER.unpack_from(buffer)
            if length > LONGEST:
                raise EngineError(f"NRI sent a message of {length} bytes, which is over its own limit")
            if len(buffer) < (end := HEADER.size + length):
                break
            data = bytes(buffer[HEADER.size : end])
            del buffer[:end]
            yield Message(channel, stream, kind, data)


class Connection:
    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(path)
        except OSError as error:
            self._socket.close()
            raise EngineError(
                f"cannot reach NRI at {path}: {error.strerror}. If containerd is running, NRI is off. To "
                'turn it on, set `disable = false` under [plugins."io.containerd.nri.v1.nri"] in the '
                "node's /etc/containerd/config.toml, and restart containerd. Or else use the sidecar"
            ) from None

    def serve(self, handle: Callable[[str, bytes], bytes | None]) -> None:
        """Register, and answer each call until that fails with `EngineError`.

        `handle` gets a method and its payload, and gives the answer, or None for a method that it lacks.
        """
        registration = encode("Register", name=_NAME, index=_INDEX)
        call = encode("Request", service=_SERVICE, method=b"RegisterPlugin", payload=registration)
        try:
            with self._socket, self._socket.makefile("rb") as stream:
                self._socket.sendall(frame(Message(RUNTIME, 1, REQUEST, call)))
                for message in read_messages(stream.read):
                    if message.channel == RUNTIME:
                        if (status := decode("Response", message.data).status).code:
                            raise EngineError(f"NRI refused the plugin: {os.fsdecode(status.message)}")
                    elif message.type == REQUEST:
                        request = decode("Request", message.data)
                        answer = _response(handle(os.fsdecode(request.method), request.payload))
                        self._socket.sendall(frame(Message(PLUGIN, message.stream, RESPONSE, answer)))
        except OSError as error:
            raise EngineError(f"the NRI connection broke: {error.strerror}") from None

    def close(self) -> None:
        """From any thread. It makes `serve` end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _response(payload: bytes | None) -> bytes:
    if payload is None:
        return encode("Response", status={"code": _UNIMPLEMENTED})
    return encode("Response", payload=payload)
