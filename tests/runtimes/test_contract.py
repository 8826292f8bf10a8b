"""What every way into a filesystem promises."""

import os
import stat
import threading

import pytest

from agentstated.fs.base import Write
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.docker.runtime import DockerRuntime
from tests.rig.tools import require_root
from tests.rig.waiting import until

TOP = "/workspaces/demo"
NAMES = ["a b", "new\nline", "-rf", "$(touch x)", "'\"\\", "*", os.fsdecode(b"\xff\xfe"), "é" * 120]
BIG = bytes(range(256)) * 9000
WAYS = {
    "folder": None,
    "direct": ("busybox", "direct"),
    "busybox": ("busybox", "exec"),
    "gnu": ("gnu", "exec"),
    "no-shell": ("bare", "exec"),
    "stopped": ("busybox", "auto"),
}


def file(path, data=b"x", **options):
    return Write(path, "file", 1000, 1000, size=len(data), content=[data], **options)


def link(path, target):
    return Write(path, "link", 1000, 1000, target=target)


@pytest.fixture(params=WAYS)
def files(request, tmp_path):
    if request.param == "folder":
        (tmp_path / f"root{TOP}").mkdir(parents=True)
        os.mkfifo(tmp_path / f"root{TOP}/fifo")
        with LocalFilesystem.of_folder(tmp_path / "root") as files:
            yield files
        return
    image, mode = WAYS[request.param]
    if mode == "direct":
        require_root()
    fifo = "/opt/odd/busybox mkfifo fifo" if image == "bare" else "mkfifo fifo"
    box = request.getfixturevalue("containers").run(image=image)
    box.sh(fifo)
    if request.param == "stopped":
        box.stop()
    engine = DockerRuntime("host")
    with engine.attach(engine.inspect(box.id), mode) as access:
        access.found_state()
        yield access.filesystem


def test_what_is_written_reads_back(files):
    deep = TOP + "/d" * 60
    steps = [file(f"{TOP}/new/{name}", os.fsencode(name), mode=0o6666, mtime_ns=10**18) for name in NAMES]
    steps += [Write(f"{TOP}/locked", "dir", 1000, 1000, 0o555), file(f"{TOP}/locked/big", BIG), file(deep)]
    assert files.write(steps) == []
    for batched in (False, True):
        files.forget()
        if batched:
            files.expect_tree(TOP, ["locked"])
            files.expect_reads([(f"{TOP}/new/{name}", 0) for name in NAMES])
        listing = files.scan(f"{TOP}/new")
        assert sorted(listing) == sorted(NAMES)
        for name, found in listing.items():
            assert (found.mode, found.mtime_ns) == (stat.S_IFREG | 0o666, 10**18)
            assert files.read(f"{TOP}/new/{name}", 999) == os.fsencode(name)
        assert files.scan(TOP)["new"].uid == 1000 or os.geteuid()
        assert files.stat(f"{TOP}/locked").mode == stat.S_IFDIR | 0o555
        assert files.read(deep, 9) == b"x"
        with files.open(f"{TOP}/locked/big") as big:
            assert big.read(5001, 100) == BIG[5001:5101]
            assert big.read(len(BIG) - 3, 100) == BIG[-3:]

    for path in (f"{TOP}/fifo", f"{TOP}/new", f"{TOP}/none", f"{deep}/below", "/dev/zero", "/proc/version"):
        with pytest.raises(FileNotFoundError):
            files.open(path)
    assert stat.S_ISFIFO(files.stat(f"{TOP}/fifo").mode)
    assert files.scan(f"{TOP}/fifo") is None
    assert files.stat(f"{TOP}/none/none") is None

    def broken():
        yield b"half"
        raise ConnectionError

    with pytest.raises(ConnectionError):
        files.write([Write(f"{TOP}/locked/half", "file", 1000, 1000, size=8, content=broken())])
    assert list(files.scan(f"{TOP}/locked")) == ["big"]
    failures = files.write([file(f"{TOP}/new"), file(f"{TOP}/x/projects/fine")])
    assert [path for path, _ in failures] == [f"{TOP}/new"]
    assert files.search("projects") == [f"{TOP}/x/projects"]


def test_files_links_and_empty_folders_are_deleted_and_nothing_else(files):
    odd = f"{TOP}/old/{NAMES[-2]}"
    assert files.write([file(odd), file(f"{TOP}/full/kept"), link(f"{TOP}/link", "full")]) == []
    paths = (odd, f"{TOP}/old", f"{TOP}/link", f"{TOP}/full")
    failures = files.write([Write(path, "absent", 1000, 1000) for path in paths])
    assert [path for path, _ in failures] == [f"{TOP}/full"]
    assert sorted(files.scan(TOP)) == ["fifo", "full"]
    assert files.read(f"{TOP}/full/kept", 9) == b"x"
    assert files.stat(f"{TOP}/full/kept/far/below/a-file") is None


def test_symlinks_stay_inside(files, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("host")
    links = {"absolute": str(outside), "up": "../" * 20 + str(outside)[1:], "loop": "loop"}
    assert files.write([link(f"{TOP}/{name}", target) for name, target in links.items()]) == []
    assert files.readlink(f"{TOP}/up") == links["up"]
    assert files.resolve(f"{TOP}/up/secret") == f"{outside}/secret"
    for name in links:
        assert files.read(f"{TOP}/{name}/secret", 9) is None
        assert files.scan(f"{TOP}/{name}") is None
    assert files.write([file(f"{TOP}/absolute/secret", b"inside"), file(f"{TOP}/loop", b"plain")]) == []
    assert files.read(f"{TOP}/up/secret", 9) == b"inside"
    assert files.read(f"{TOP}/loop", 9) == b"plain"
    assert (outside / "secret").read_text() == "host"


def test_a_symlink_swapped_in_leads_nowhere(tmp_path):
    root, outside, done = tmp_path / "root", tmp_path / "outside", threading.Event()
    (root / "real").mkdir(parents=True)
    outside.mkdir()
    (outside / "file").write_text("host")
    (root / "link").symlink_to(outside)

    def swap():
        while not done.is_set():
            for name in ("real", "link"):
                try:
                    (root / name).rename(root / "place")
                    (root / "place").rename(root / name)
                except OSError:
                    (root / "place").rename(root / os.urandom(8).hex())

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        with LocalFilesystem.of_folder(root) as files:
            for _ in range(300):
                assert files.read("/place/file", 9) != b"host"
                files.write([file("/place/file")])
    finally:
        done.set()
        swapper.join()
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "host")]


@pytest.mark.parametrize(("image", "mode"), [WAYS["direct"], WAYS["busybox"], WAYS["gnu"]])
def test_a_running_container_shows_its_tmpfs_and_processes(containers, image, mode):
    require_root()
    box = containers.run("--read-only", "--tmpfs", "/tmp", "-v", "/data", image=image, env={"MARK": "1"})
    engine = DockerRuntime("host")
    with engine.attach(engine.inspect(box.id), mode) as access:
        files = access.filesystem
        steps = [file("/tmp/a/b"), file("/tmp/a/c"), Write("/tmp/a/c", "absent", 0, 0), file("/data/e/f")]
        assert [path for path, _ in files.write([*steps, file("/etc/new")])] == ["/etc/new"]
        assert box.sh("stat -c %u /tmp/a /tmp/a/* /data/e") == "1000\n" * 3
        assert files.read("/tmp/a/b", 9) == b"x"
        box.exec("sleep", "100", user="other", env={"MARK": "2"}, workdir="/data", detach=True)

        def marked():
            return {(found.uid, found.env.get("MARK"), found.cwd) for found in files.processes()}

        until(lambda: marked() >= {(1000, "1", TOP), (1001, "2", "/data")})


@pytest.mark.parametrize(
    ("way", "flags"), [("direct", []), ("busybox", []), ("gnu", []), ("busybox", ["--cap-drop=ALL"])]
)
def test_a_file_is_replaced_in_one_step(containers, way, flags):
    require_root()
    image, mode = WAYS[way]
    box = containers.run("--tmpfs", "/tmp:uid=1000", *flags, image=image)
    paths = [f"{folder}/{name}" for folder in (TOP, "/tmp") for name in ("big", *NAMES)]
    engine = DockerRuntime("host")
    with engine.attach(engine.inspect(box.id), mode) as access:
        files = access.filesystem
        assert files.write([link(f"{TOP}/to-folder", "/tmp"), *(file(path, BIG) for path in paths)]) == []
        seen, done, root = set(), threading.Event(), f"/proc/{box.pid}/root"

        def watch():
            while not done.is_set():
                for path in (f"{root}{TOP}/big", f"{root}/tmp/big"):
                    try:
                        seen.add(os.stat(path).st_size)
                    except FileNotFoundError:
                        seen.add(None)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            failures = files.write([file(path, BIG + b"new") for path in (f"{TOP}/to-folder", *paths)])
        finally:
            done.set()
            watcher.join()
        assert failures == []
        assert seen <= {len(BIG), len(BIG) + 3}
        for folder, more in ((TOP, ["to-folder"]), ("/tmp", [])):
            found = {name: (entry.size, entry.uid) for name, entry in files.scan(folder).items()}
            assert found == dict.fromkeys(["big", *NAMES, *more], (len(BIG) + 3, 1000))


def test_a_replacement_that_does_not_fit_leaves_the_old_file(containers):
    box = containers.run("--tmpfs", "/tmp:size=1m")
    box.write("/tmp/a", "old")
    engine = DockerRuntime("host")
    with engine.attach(engine.inspect(box.id), "exec") as access:
        ((path, cause),) = access.filesystem.write([file("/tmp/a", BIG)])
    assert path == "/tmp/a" and "No space left" in cause
    assert box.sh("ls -A /tmp; cat /tmp/a") == "a\nold"


def test_a_write_under_the_tmpfs_of_a_created_container_fails(containers):
    engine = DockerRuntime("host")
    with engine.attach(engine.inspect(containers.create("--tmpfs", "/tmp").id), "direct") as access:
        assert [path for path, _ in access.filesystem.write([file("/tmp/a"), file(f"{TOP}/a")])] == ["/tmp/a"]
        assert access.wait(None).ended
