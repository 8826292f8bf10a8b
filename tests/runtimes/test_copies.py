from agentstated.runtimes.docker import archive_fs
from agentstated.runtimes.docker.archive_api import ArchiveApi
from agentstated.runtimes.docker.runtime import DockerRuntime

TOP = "/workspaces/demo"


def test_more_small_files_than_memory_holds_take_few_downloads(containers, monkeypatch):
    box = containers.create(
        command="for d in a b/x b/y; do mkdir -p $d; for n in $(seq 40); do seq -w $n 300 > $d/$n; done; done"
    )
    box.start().wait()
    paths = [f"{TOP}/{folder}/{number}" for folder in ("b/y", "b/x", "a") for number in range(1, 41)]
    downloads, get, engine = [], ArchiveApi.get, DockerRuntime("host")
    monkeypatch.setattr(archive_fs, "CACHE_BYTES", 30_000)
    monkeypatch.setattr(ArchiveApi, "get", lambda self, path: downloads.append(path) or get(self, path))
    with engine.attach(engine.inspect(box.id), "exec") as access:
        access.filesystem.expect_tree(TOP, ())
        access.filesystem.expect_reads([(path, 0) for path in paths])
        for path in paths:
            first = int(path.rpartition("/")[2])
            assert access.filesystem.read(path, 9999) == b"".join(b"%03d\n" % n for n in range(first, 301))
    assert len(downloads) <= 8
