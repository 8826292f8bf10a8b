"""A scripted Messages API, so that the real Claude CLI runs with no network and no account."""

import ctypes
import importlib.util
import json
import re
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

API_KEY = "made-up-key-for-tests"
TOOLS = "Write,Edit,Read,Bash,Agent,Task"
CLONE_NEWNET = 0x40000000


def claude_binary():
    return Path(importlib.util.find_spec("claude_agent_sdk").origin).parent / "_bundled" / "claude"


def tool(name, /, **input):
    """A step that calls one of the CLI's tools."""
    return {"type": "tool_use", "name": name, "input": input}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        usage = {"input_tokens": 120, "output_tokens": 12}
        if self.path.partition("?")[0] != "/v1/messages":
            self.send("application/json", json.dumps(usage))
            return
        self.server.model.requests.append(request)
        content = self.server.model.reply(request)
        message = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": "tool_use" if content[-1]["type"] == "tool_use" else "end_turn",
            "usage": usage,
        }
        if request.get("stream"):
            events = (
                f"event: {e}\ndata: {json.dumps({'type': e} | data)}\n\n" for e, data in _events(message)
            )
            self.send("text/event-stream", "".join(events))
        else:
            self.send("application/json", json.dumps(message))

    def send(self, content_type, text):
        # A test may have killed the CLI while it waited.
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Model:
    """Replies depend only on the request, so retries, resumes and subagents need no bookkeeping.

    With a `holder`, it listens in that container's network, which has nothing but loopback.
    """

    handler = Handler

    def __init__(self, holder=None):
        self.requests = []
        self._scripts = {}
        with ThreadPoolExecutor(1) as thread:
            self._server = thread.submit(_listen, self.handler, holder and holder.pid).result()
        self._server.model = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {
            "ANTHROPIC_API_KEY": API_KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        self.docker_args = [
            f"--network={f'container:{holder.id}' if holder else 'host'}",
            f"--volume={claude_binary()}:/usr/local/bin/claude:ro",
            *(f"--env={name}={value}" for name, value in self.env.items()),
        ]

    def on(self, cue, *steps):
        """Play these steps, one for each request, after a prompt that holds `cue`.

        A step is text, a `tool(...)`, a list of those, or a function from the request to one of them.
        """
        self._scripts[cue] = steps

    def command(self, prompt, *flags):
        return ["claude", "-p", prompt, "--allowedTools", TOOLS, "--output-format", "json", *flags]

    def ask(self, container, prompt, *flags, **options):
        """Run one prompt in a container that was given `docker_args`, and return the CLI's result."""
        return json.loads(container.exec(*self.command(prompt, *flags), **options).stdout)

    def last_conversation(self):
        """The messages of the latest request by an agent, as JSON text."""
        latest = next(request for request in reversed(self.requests) if request.get("tools"))
        return json.dumps(latest["messages"], ensure_ascii=False)

    def reply(self, request):
        step = self._next_step(request)
        step = step(request) if callable(step) else step
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"id": new_id("toolu"), **part}
            for part in (step if isinstance(step, list) else [step])
        ]

    def _turns(self, request):
        """What the model was told, with None for each of its own answers."""
        # Side requests, such as the one for a title, offer no tools.
        for message in request["messages"] if request.get("tools") else ():
            yield None if message["role"] == "assistant" else _typed(message)

    def _next_step(self, request):
        cue, answered = None, 0
        for told in self._turns(request) if self._scripts else ():
            if told is None:
                answered += 1
            elif cues := re.findall("|".join(map(re.escape, self._scripts)), told):
                cue, answered = cues[-1], 0
        steps = self._scripts.get(cue, ())
        return steps[answered] if answered < len(steps) else "ok"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def _listen(handler, pid):
    """A socket stays in the namespace where it was made, so one short-lived thread goes there."""
    if pid:
        with open(f"/proc/{pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter the holder's network")
    return ThreadingHTTPServer(("127.0.0.1", 0), handler)


def _typed(message):
    content = message["content"]
    return content if isinstance(content, str) else " ".join(block.get("text", "") for block in content)


def new_id(kind):
    return f"{kind}_{secrets.token_hex(12)}"


def _events(message):
    yield "message_start", {"message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty, deltas = {"input": {}}, [("input_json", "partial_json", json.dumps(block["input"]))]
        else:
            fields = [field for field in ("text", "thinking", "signature") if field in block]
            empty, deltas = dict.fromkeys(fields, ""), [(field, field, block[field]) for field in fields]
        yield "content_block_start", {"index": index, "content_block": block | empty}
        for kind, field, value in deltas:
            yield "content_block_delta", {"index": index, "delta": {"type": f"{kind}_delta", field: value}}
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    yield "message_stop", {}
