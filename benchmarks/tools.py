"""agentstated and its peers, each as the commands that store a folder and bring it back."""

import os
import shlex
from pathlib import Path

from benchmarks.measuring import measure
from tests.rig.product import EXECUTABLE
from tests.rig.servers import ACCESS_KEY, SECRET_KEY


class Tool:
    """It starts with an empty bucket, and keeps its caches in `home`."""

    def __init__(self, bucket, home, root):
        self.bucket, self.home, self.root = bucket, Path(home), Path(root)
        self.home.mkdir()

    def variables(self):
        return {"PATH": os.environ["PATH"], "HOME": str(self.home)} | self.bucket.aws_env | self.environment()

    def run(self, *command):
        return measure(command, self.variables())


class Agentstated(Tool):
    name = "agentstated"

    def environment(self):
        return self.bucket.env

    def upload(self):
        return self.run(EXECUTABLE, "sync", "--root", self.root)

    def restore(self, folder):
        return self.run(EXECUTABLE, "restore", "latest", "--to", folder, "--state-dir", self.home / "unused")


class Restic(Tool):
    name = "restic"

    def __init__(self, *args):
        super().__init__(*args)
        self.run("restic", "init")

    def environment(self):
        return {"RESTIC_REPOSITORY": f"s3:{self.bucket.endpoint}/{self.bucket.name}", "RESTIC_PASSWORD": "x"}

    def upload(self):
        return self.run("restic", "backup", "--quiet", self.root)

    def restore(self, folder):
        return self.run("restic", "restore", "--quiet", f"latest:{self.root}", "--target", folder)


class Rclone(Tool):
    name = "rclone"

    def environment(self):
        settings = {
            "CONFIG_STORE_TYPE": "s3",
            "S3_PROVIDER": "Minio",
            "S3_ENDPOINT": self.bucket.endpoint,
            "S3_ACCESS_KEY_ID": ACCESS_KEY,
            "S3_SECRET_ACCESS_KEY": SECRET_KEY,
            "S3_NO_CHECK_BUCKET": "true",
            "S3_NO_HEAD": "true",
            "S3_CHUNK_SIZE": "16M",
            "TRANSFERS": "32",
            "CHECKERS": "32",
            "FAST_LIST": "true",
            "USE_SERVER_MODTIME": "true",
        }
        return {f"RCLONE_{name}": value for name, value in settings.items()}

    def upload(self):
        return self.run("rclone", "sync", "--update", self.root, f"store:{self.bucket.name}")

    def restore(self, folder):
        return self.run("rclone", "copy", f"store:{self.bucket.name}", folder)


class Tar(Rclone):
    name = "tar+zstd"

    def upload(self):
        return self._pipe("tar -C {} -c . | zstd -T0 | rclone rcat {}", self.root)

    def restore(self, folder):
        return self._pipe("mkdir {0} && rclone cat {1} | zstd -d | tar -C {0} -x", folder)

    def _pipe(self, script, folder):
        script = script.format(shlex.quote(str(folder)), f"store:{self.bucket.name}/all.tar.zst")
        return self.run("bash", "-o", "pipefail", "-c", script)


TOOLS = (Agentstated, Restic, Rclone, Tar)
