"""A scripted Responses API, so that the real Codex CLI runs with no network and no account."""

import importlib.util
import json
import re
from datetime import UTC, datetime
from pathlib import Path

from tests.rig.agents import WORK, Agent
from tests.rig.model import Handler, Model, new_id

API_KEY = "made-up-codex-key-for-tests"
_USAGE = {
    "input_tokens": 120,
    "input_tokens_details": {"cached_tokens": 20},
    "output_tokens": 12,
    "total_tokens": 132,
}


def codex_package():
    return Path(importlib.util.find_spec("codex_cli_bin").origin).parent


def call(name, /, namespace=None, **arguments):
    """A step that calls one of the CLI's tools."""
    where = {"namespace": namespace} if namespace else {}
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), **where}


def shell(command, **more):
    return call("exec_command", cmd=command, login=False, **more)


class _Responses(Handler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.model.requests.append(request)
        response = {"id": new_id("resp")}
        events = (
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": self.server.model.reply(request)},
            {"type": "response.completed", "response": response | {"usage": _USAGE}},
        )
        self.send("text/event-stream", "".join(f"data: {json.dumps(event)}\n\n" for event in events))


class CodexModel(Model):
    """A step is text, a `call(...)`, or a function from the request to one of them."""

    handler = _Responses

    def __init__(self, holder=None):
        super().__init__(holder)
        self.env = {"RIG_API_KEY": API_KEY}
        self.docker_args = [
            self.docker_args[0],
            f"--volume={codex_package()}:/opt/codex:ro",
            f"--env=RIG_API_KEY={API_KEY}",
        ]
        self.settings = {
            "model": '"scripted"',
            "model_provider": '"rig"',
            "model_providers.rig": f'{{name="rig", base_url="{self.url}/v1", env_key="RIG_API_KEY"}}',
            "sandbox_mode": '"danger-full-access"',
            "approval_policy": '"never"',
            "check_for_update_on_startup": "false",
            "analytics.enabled": "false",
            "features.plugins": "false",
            "features.apps": "false",
        }

    def command(self, prompt, *verb):
        """`verb` is nothing for a new session, or such words as `resume ID`."""
        options = (f"--config={name}={value}" for name, value in self.settings.items())
        return ["/opt/codex/bin/codex", "exec", "--json", "--skip-git-repo-check", *options, *verb, prompt]

    def ask(self, container, prompt, *verb, **options):
        """Run one prompt in a container that was given `docker_args`, and return its session's id."""
        return thread_id(container.exec(*self.command(prompt, *verb), **options).stdout)

    def last_conversation(self):
        return json.dumps(self.requests[-1]["input"], ensure_ascii=False)

    def reply(self, request):
        step = self._next_step(request)
        step = step(request) if callable(step) else step
        if isinstance(step, dict):
            return {"call_id": new_id("call"), **step}
        content = [{"type": "output_text", "text": step}]
        return {"type": "message", "id": new_id("msg"), "role": "assistant", "content": content}

    def _turns(self, request):
        for item in request["input"]:
            if item.get("role") == "assistant" or item["type"].endswith("_call"):
                yield None
            elif item.get("role") == "user" or item["type"] == "agent_message":
                yield " ".join(part.get("text", "") for part in item["content"])


def thread_id(output):
    return re.search(r'"thread_id":"([^"]+)"', output)[1]


class Thread(Agent):
    """A stand-in: it writes what Codex would, under a folder that serves as `/`."""

    def __init__(self, root, cwd=WORK, config="/home/agent/.codex", session=None, rollout="", **meta):
        super().__init__(root, cwd, config, session=session)
        began = datetime.now(UTC)
        name = f"rollout-{began:%Y-%m-%dT%H-%M-%S}-{self.id}{rollout and '_'}{rollout}.jsonl"
        self.transcript = f"{config}/sessions/{began:%Y/%m/%d}/{name}"
        self.line("session_meta", id=self.id, cwd=cwd, **meta)

    def line(self, kind, /, **payload):
        entry = {"timestamp": datetime.now(UTC).isoformat(), "type": kind, "payload": payload}
        self.append(self.transcript, json.dumps(entry) + "\n")
        return self

    def say(self, text="hello"):
        self.line("event_msg", type="task_started").line("turn_context", cwd=self.cwd, model="scripted")
        self.line("response_item", type="message", role="user", content=[{"text": text}])
        return self.line(
            "event_msg", type="item_completed", item={"type": "UserMessage", "content": [{"text": text}]}
        )

    def run(self, command, output="", writes=None):
        id = new_id("call")
        self.line("response_item", **shell(command), call_id=id)
        for path, data in (writes or {}).items():
            self.write(path, data)
        return self.line("response_item", type="function_call_output", call_id=id, output=output)

    def reply(self, text="done"):
        self.line("response_item", type="message", role="assistant", content=[{"text": text}])
        usage = {"input_tokens": 120, "cached_input_tokens": 20, "output_tokens": 12}
        self.line("token_usage_record", response_id=new_id("resp"), usage=usage)
        return self.line("event_msg", type="task_complete")

    def base(self):
        """What a rollout that goes on from here says of this one."""
        return {"thread_id": self.id, "end_byte_offset": self.path(self.transcript).stat().st_size}

    def fork(self):
        return Thread(self.root, self.cwd, self.config, history_base=self.base())

    def spawn(self):
        child = Thread(self.root, self.cwd, self.config, parent_thread_id=self.id)
        self.run("spawn", json.dumps({"agent_id": child.id}))
        return child
