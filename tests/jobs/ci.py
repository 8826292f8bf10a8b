"""Just enough of GitHub's and GitLab's runners to run the scripts in deploy/ci as they are."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.rig.product import EXECUTABLE
from tests.rig.waiting import until

ROOT = Path(__file__).parents[2]
GITHUB = ROOT / "deploy/ci/github"
ACTION = yaml.safe_load((GITHUB / "action.yml").read_text())
TEMPLATE = yaml.safe_load((ROOT / "deploy/ci/gitlab/agentstated.yml").read_text())
TAGS = {"repository": "acme/shop", "run": "77", "attempt": "2", "job": "fix", "commit": "abc123"}
PATH = f"{EXECUTABLE.parent}:{os.environ['PATH']}"
GITLAB_ENV = dict(
    zip(
        ("CI_PROJECT_PATH", "CI_PIPELINE_ID", "CI_JOB_ID", "CI_JOB_NAME", "CI_COMMIT_SHA"),
        TAGS.values(),
        strict=True,
    )
)


class Job:
    """`meanwhile(process)` is called once the agent has printed "ready", and returns true to cancel."""

    def __init__(self, spawn, folder):
        self._spawn, self.folder = spawn, Path(tempfile.mkdtemp(dir=folder))
        self.checkout = self.folder / "checkout"
        self.checkout.mkdir()
        self._log, self.codes, self.cancelled = self.folder / "log", [], False

    def shell(self, command, env, meanwhile=None):
        env = {"AGENTSTATED_STORE": None, "PATH": PATH, **env}
        with self._log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = self._spawn(*command, env=env, cwd=self.checkout, start_new_session=True, **streams)
        if meanwhile:
            until(lambda: "ready\n" in self.log or process.poll() is not None)
            self.cancelled = bool(meanwhile(process))
        self.codes.append(process.wait(90))

    @property
    def log(self):
        return self._log.read_text()

    @property
    def code(self):
        return next(filter(None, self.codes), 0)


class GitHub(Job):
    leftovers = None

    def use(self, inputs, env=(), meanwhile=None):
        assert inputs.keys() <= ACTION["inputs"].keys()
        context = {
            f"inputs.{n}": str(inputs.get(n, i.get("default", ""))) for n, i in ACTION["inputs"].items()
        }
        output, before = self.folder / "output", len(self.codes)
        names = ("REPOSITORY", "RUN_ID", "RUN_ATTEMPT", "JOB", "SHA", "OUTPUT", "STEP_SUMMARY", "ACTION_PATH")
        values = (*TAGS.values(), output, self.folder / "summary", GITHUB)
        env = {f"GITHUB_{n}": v for n, v in zip(names, values, strict=True)} | dict(env)
        env |= {"GITHUB_WORKSPACE": self.checkout}

        def fill(text):
            return re.sub(r"\$\{\{ (.*?) }}", lambda match: context.get(match[1], ""), str(text))

        def holds(condition):
            code = re.sub(r"(inputs|steps)\.[\w.-]+", lambda m: repr(context.get(m[0], "")), condition)
            fine = not self.cancelled and not any(self.codes[before:])
            code = code.replace("&&", "and").replace("||", "or")
            return eval(code, {"always": lambda: True, "success": lambda: fine})

        for step in (step for step in ACTION["runs"]["steps"] if holds(step["if"])):
            if "uses" in step:
                self.leftovers = Path(fill(step["with"]["path"]))
                continue
            output.write_text("")
            own = {name: fill(value) for name, value in step["env"].items()} | {"RUNNER_TEMP": self.folder}
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            self.shell(command, env | own, meanwhile if step["run"].endswith(" run") else None)
            if "id" in step:
                ended = "cancelled" if self.cancelled else "failure" if self.codes[-1] else "success"
                context[f"steps.{step['id']}.outcome"] = ended
            for name, _, value in (line.partition("=") for line in output.read_text().splitlines()):
                context[f"steps.{step['id']}.outputs.{name}"] = value
        return self

    @property
    def summary(self):
        return (self.folder / "summary").read_text()


class GitLab(Job):
    def play(self, name, script, env, meanwhile=None, shell=("sh", "-ec")):
        job, env = TEMPLATE[name], {**GITLAB_ENV, "CI_PROJECT_DIR": self.checkout, **env}
        self.shell([*shell, "\n".join(job["before_script"] + job.get("script", [script]))], env, meanwhile)
        self.shell([*shell, "\n".join(job["after_script"])], env)
        return self

    def _artifact(self, name):
        (folder,) = TEMPLATE[".agentstated-job"]["artifacts"]["paths"]
        return self.checkout / folder / name

    @property
    def leftovers(self):
        return path if (path := self._artifact("leftovers.tar")).exists() else None

    @property
    def summary(self):
        return self._artifact("summary.md").read_text()
