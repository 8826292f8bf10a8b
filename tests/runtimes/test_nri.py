"""NRI with no cluster: the wire, what is made of a pod, and the hold. tests/kubernetes has the real thing."""

import io
import os
import random
import signal
import socket
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from agentstated.errors import EngineError
from agentstated.runtimes.container import Container, Workspace
from agentstated.runtimes.nri import connection, plugin
from agentstated.runtimes.nri.connection import CHUNK, HEADER, PLUGIN, REQUEST, Message, frame, read_messages
from agentstated.runtimes.nri.describe import Pod, pod_container, workspace_of
from agentstated.runtimes.nri.freezer import TraceFreezer
from agentstated.runtimes.nri.messages import decode, encode
from agentstated.runtimes.procfs.exec_trap import is_stopped
from tests.rig import tools

NOW = 1_800_000_000
KUBELET = b"/var/lib/kubelet/pods/u/volumes/kubernetes.io~"
POD = {"id": b"p", "name": b"web", "namespace": b"team", "uid": b"u"}
POD["annotations"] = [{"key": b"agentstated.restore", "value": b"latest"}]
CONTAINER = {"id": b"c", "pod": b"p", "name": b"agent", "state": plugin.RUNNING, "env": [b"A=\xff"], "pid": 7}
CONTAINER["mounts"] = [
    {"destination": b"/work/", "type": b"bind", "source": KUBELET + b"empty-dir/work"},
    {"destination": b"/data", "type": b"bind", "source": KUBELET + b"csi/pv/mount"},
    {"destination": b"/keys", "type": b"bind", "source": KUBELET + b"secret/keys", "options": [b"ro"]},
    {"destination": b"/proc", "type": b"proc"},
]


def call(stream, method, kind, **fields):
    request = encode("Request", method=method, payload=encode(kind, **fields))
    return frame(Message(PLUGIN, stream, REQUEST, request))


CALLS = [
    call(1, b"Configure", "Configure", version=b"2.1"),
    call(3, b"Synchronize", "Synchronize", containers=[CONTAINER], more=1),
    call(5, b"Synchronize", "Synchronize", pods=[POD]),
    call(7, b"StateChange", "StateChange", event=plugin.START, pod=POD, container=CONTAINER),
    call(9, b"StopContainer", "Lifecycle", pod=POD, container=CONTAINER),
    call(11, b"OfALaterVersion", "Lifecycle"),
]


class Node:
    def __init__(self):
        self.heard = []

    def synchronized(self, running):
        self.heard.append([each.title for each in running])

    def starting(self, container):
        self.heard.append((container.title, workspace_of(container.pod, NOW).name))
        return ()

    def ended(self, container):
        self.heard.append(container)
        return ()


@pytest.fixture
def play(cli):
    """Plays the engine's side. Gives what the node heard, what was answered, and why the plugin ended."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(cli.folder / "nri.sock"))
        listener.listen()

        def run(data):
            node, answers = Node(), []

            def engine():
                with listener.accept()[0] as peer, peer.makefile("rb") as stream:
                    try:
                        peer.sendall(data)
                        peer.shutdown(socket.SHUT_WR)
                        answers.extend(read_messages(stream.read))
                    except (EngineError, ConnectionError):
                        return

            (thread := threading.Thread(target=engine)).start()
            with pytest.raises(EngineError) as ended:
                list(plugin.Plugin(path, node))
            thread.join()
            return node.heard, answers, str(ended.value)

        yield run


def test_it_registers_and_answers_old_new_and_unknown_calls(play):
    heard, (registration, *answers), _ = play(b"".join(CALLS))
    assert heard == [["team/web/agent"], ("team/web/agent", "team/pod/web"), "c"]
    assert decode("Request", registration.data).method == b"RegisterPlugin"
    responses = {answer.stream: decode("Response", answer.data) for answer in answers}
    assert [response.status.code for response in responses.values()] == [0, 0, 0, 0, 0, 12]
    assert decode("Configured", responses[1].payload).events == 0b110_0010_0000
    assert [decode("Synchronized", responses[stream].payload).more for stream in (3, 5)] == [1, 0]


def test_messages_come_whole_however_the_channels_are_cut_and_interleaved():
    rng = random.Random(1)
    for _ in range(200):
        sent = [Message(rng.choice((1, 2)), n, REQUEST, rng.randbytes(rng.randrange(60))) for n in range(8)]
        left = {c: b"".join(frame(m)[CHUNK.size :] for m in sent if m.channel == c) for c in (1, 2)}
        wire, read = b"", []
        while any(left.values()):
            channel, size = rng.choice((1, 2)), rng.randrange(50)
            chunk, left[channel] = left[channel][:size], left[channel][size:]
            wire += CHUNK.pack(channel, len(chunk)) + chunk
        with pytest.raises(EngineError, match="closed"):
            read.extend(read_messages(io.BytesIO(wire).read))
        assert sorted(read) == sorted(sent)


@pytest.mark.parametrize("rounds", [1000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_a_damaged_stream_ends_the_connection_with_a_plain_error(play, rounds):
    rng, reasons = random.Random(2), set()
    for _ in range(rounds):
        data = bytearray(b"".join(CALLS))
        for _ in range(rng.randint(1, 4)):
            at, size = rng.randrange(len(data)), rng.choice((1, 1, 1, 4))
            data[at : at + size] = rng.randbytes(rng.choice((size, size, size, 0, 9)))
        reason = play(bytes(data))[2]
        assert "cannot serve NRI" not in reason, data.hex()
        reasons.add(reason.split()[-1])
    assert {"closed", "read", "nri_socket"} <= reasons


def test_a_length_over_the_limit_is_refused_before_it_is_read():
    header = HEADER.pack(connection.LONGEST + 1, 1, REQUEST, 0)
    for wire in (CHUNK.pack(PLUGIN, 1 << 31), CHUNK.pack(PLUGIN, len(header)) + header):
        with pytest.raises(EngineError, match=r"not NRI|limit"):
            next(read_messages(io.BytesIO(wire).read))


def test_where_nri_is_off_it_says_how_to_turn_it_on():
    with pytest.raises(EngineError, match=r"disable = false.*restart containerd"):
        plugin.Plugin("/nonexistent/nri.sock", Node())


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("web", {"agentstated.workspace": "other/shop"}, "other/shop"),
        ("web-7d4b9c6f5-x2x9k", {"pod-template-hash": "7d4b9c6f5"}, "deployment/web"),
        ("w" * 54 + "-7d4x2x9k", {"pod-template-hash": "7d4b9c6f5"}, "deployment/" + "w" * 54),
        ("db-2", {"statefulset.kubernetes.io/pod-name": "db-2"}, "statefulset/db-2"),
        ("x", {"batch.kubernetes.io/job-name": f"nightly-{NOW // 60}"}, "cronjob/nightly"),
        ("x", {"batch.kubernetes.io/job-name": "task-20270104"}, "job/task-20270104"),
        (
            "x",
            {"batch.kubernetes.io/job-name": "a", "batch.kubernetes.io/job-completion-index": "0"},
            "job/a/0",
        ),
    ],
)
def test_a_workspace_is_the_owners_and_lies_in_the_namespace(name, labels, expected):
    assert workspace_of(Pod("u", "team", name, labels), NOW).name == f"team/{expected}"


def test_only_the_main_container_is_restored_and_owns_the_empty_dirs():
    found = decode("Lifecycle", encode("Lifecycle", pod=POD, container=CONTAINER))
    told = pod_container(found.pod, found.container)
    assert [(m.path, m.type, m.writable, m.shared) for m in told.own_mounts(is_main=True)] == [
        ("/data", "volume", True, True),
        ("/keys", "bind", False, True),
        ("/work", "volume", True, False),
    ]
    assert all(mount.shared for mount in told.own_mounts(is_main=False))
    assert told.own_labels() == {"agentstated.restore": "latest"} and not told.own_labels(is_main=False)


@pytest.mark.parametrize("ending", ["thaw", signal.SIGKILL, signal.SIGSTOP])
def test_a_hold_ends_even_if_its_tracer_is_killed_or_stopped(until, ending):
    tools.require_root()
    deadline = 1 if ending == signal.SIGSTOP else 600
    with closing(TraceFreezer(deadline)) as freezer, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as held:
        container = Container("c", "c", Workspace("w", "pod"))
        assert freezer.freeze(container)
        with open(os.pidfd_open(held.pid)) as pidfd:
            freezer.hold("c", held.pid, pidfd.fileno())
        until(lambda: is_stopped(held.pid))
        held.stdin.close()
        assert freezer.freeze(container) is None and held.poll() is None
        if ending == "thaw":
            freezer.thaw("c")
        else:
            status = Path(f"/proc/{held.pid}/status").read_text()
            tracer = int(status.partition("TracerPid:")[2].split()[0])
            assert tracer
            os.kill(tracer, ending)
        assert held.wait(30) == 0
        until(lambda: not freezer.is_holding)
