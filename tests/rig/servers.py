"""S3 servers on loopback, and buckets in them."""

import os
import secrets
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.rig.processes import Background, free_port

# In the shape that Garage insists on, so that one pair serves every server.
ACCESS_KEY = "GK" + "0123456789ab" * 2
SECRET_KEY = "5ec2e7" * 10 + "5ec2"
REGION = "us-east-1"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Bucket:
    server: "Server"
    name: str
    endpoint: str
    prefix: str = "state"

    @property
    def url(self):
        return f"s3://{self.name}/{self.prefix}"

    @property
    def aws_env(self):
        return {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def env(self):
        """All that a process needs in order to use this bucket as its store."""
        return self.aws_env | {"AGENTSTATED_STORE": self.url}

    @property
    def client(self):
        return self.server.client

    def store(self):
        """The product's store on this bucket. It takes its credentials from this process's environment."""
        from agentstated import config
        from agentstated.stores.factory import open_store

        return open_store(config.load(overrides={"store": self.url, "s3.endpoint_url": self.endpoint}))

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]


class Server:
    """Subclasses give the command, and a path that answers once the server is ready."""

    ready_path = "/"

    def __init__(self, folder, address="127.0.0.1"):
        """Only MinIO takes another `address`."""
        self.folder, self.address = Path(folder), address
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.endpoint = f"http://{address}:{self.port}"
        self._process = Background(
            self.command(), self.folder / "log", env=os.environ | self.environment(), cwd=self.folder
        )
        self._process.wait_until(self.ready)

    def command(self):
        raise NotImplementedError

    def environment(self):
        return {}

    def ready(self):
        try:
            with _DIRECT.open(self.endpoint + self.ready_path, timeout=10):
                return True
        except OSError:
            return False

    @cached_property
    def client(self):
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
        )

    def signal(self, number):
        self._process.signal(number)

    def bucket(self, **options):
        name = f"test-{secrets.token_hex(6)}"
        self.client.create_bucket(Bucket=name, **options)
        return Bucket(self, name, self.endpoint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()


class Minio(Server):
    ready_path = "/minio/health/cluster"

    def command(self):
        return [
            "minio",
            "server",
            "--quiet",
            "--address",
            f"{self.address}:{self.port}",
            self.folder / "data",
        ]

    def environment(self):
        return {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }


class Moto(Server):
    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]

    def environment(self):
        return {"MOTO_SERVICE": "s3"}

    def ready(self):
        return "Running on" in self._process.log()


class SeaweedFS(Server):
    ready_path = "/status"

    def command(self):
        ports = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        return [
            *("weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self.folder}", *ports),
            *("-master.volumeSizeLimitMB=64", "-volume.max=1000", "-master.telemetry=false"),
            *("-s3", f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"),
        ]

    def environment(self):
        return {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}


class Garage(Server):
    def __init__(self, folder):
        super().__init__(folder)
        node = self._admin("node", "id", "--quiet").stdout.partition("@")[0]
        for step in (
            ("layout", "assign", "--zone", "test", "--capacity", "1G", node),
            ("layout", "apply", "--version", "1"),
            ("key", "import", "--yes", ACCESS_KEY, SECRET_KEY),
            ("key", "allow", "--create-bucket", ACCESS_KEY),
        ):
            self._admin(*step).check_returncode()

    def command(self):
        rpc = f"127.0.0.1:{free_port()}"
        (self.folder / "garage.toml").write_text(
            f'metadata_dir = "{self.folder}/meta"\ndata_dir = "{self.folder}/data"\nreplication_factor = 1\n'
            f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\nrpc_secret = "{secrets.token_hex(32)}"\n'
            f'[s3_api]\ns3_region = "{REGION}"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
        )
        return ["garage", "-c", self.folder / "garage.toml", "server"]

    def ready(self):
        return self._admin("status").returncode == 0

    def _admin(self, *args):
        command = ["garage", "-c", self.folder / "garage.toml", *args]
        return subprocess.run(command, capture_output=True, text=True, check=False)
