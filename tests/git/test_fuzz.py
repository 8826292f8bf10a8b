"""Whatever a container does to a repository, its readers answer or raise `UnreadableError`."""

import random
import time
import zlib
from contextlib import suppress

import pytest

from agentstated.git.parsing import UnreadableError
from tests.rig.mutations import damaged

FORMS = {
    "files": ("", "git pack-refs --all; git update-index --split-index"),
    "reftable": ("--ref-format=reftable", "git update-index --index-version 4"),
    "sparse": ("", "git sparse-checkout set --sparse-index d"),
}


def ask_everything(checkout, fs, paths):
    """Returns the original of each path that the base commit is said to have."""
    checkout.worktrees()
    for path in paths:
        checkout.needs(path), checkout.loose_copies(path), checkout.ignored(path, False)
    for question in (checkout.staged, checkout.remote_tips, lambda: checkout.refs.logs()):
        with suppress(UnreadableError):
            question()
    if not (snapshot := checkout.snapshot(checkout.base_commit(time.time_ns()))):
        return {}
    for path in paths:
        snapshot.holds(path, fs.stat(path)), snapshot.is_unmodified(path, fs.stat(path))
    return {path: snapshot.original(path) for path in paths}


@pytest.mark.parametrize("rounds", [150, pytest.param(20_000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_repository_never_breaks_a_reader_or_gives_a_wrong_original(
    sh, find, fs, tmp_path, form, rounds
):
    options, change = FORMS[form]
    sh(
        f"""cd origin; mkdir d e; seq 900 > d/b; seq 901 > e/c; echo '*.log' > .gitignore
        echo 'd/* text=auto' > .gitattributes; git add .; git commit -qm two; git tag -am tag v1; cd ..
        git clone -q --no-local --template= {options} origin r; cd r; {change}
        echo more >> a; git commit -qam three; echo edit >> d/b; git stash -q; echo new > d/new; git add d"""
    )
    files = sorted(path for path in (tmp_path / "r").rglob("*") if path.is_file())
    paths = [str(path) for path in files]
    true = ask_everything(find("r"), fs, paths)
    assert true[f"{tmp_path}/r/d/b"].decode() == sh("seq 900")
    rng, outcomes = random.Random(1), set()
    for _ in range(rounds):
        file = rng.choice([file for file in files if ".git" in file.parts])
        good = file.read_bytes()
        is_loose = file.parent.parent.name == "objects" and len(file.parent.name) == 2
        file.chmod(0o644)
        file.write_bytes(
            zlib.compress(damaged(rng, zlib.decompress(good))) if is_loose else damaged(rng, good)
        )
        fs.forget()
        checkout = find("r")
        originals = ask_everything(checkout, fs, paths) if checkout else {}
        assert originals.get(f"{tmp_path}/r/d/b") in (None, true[f"{tmp_path}/r/d/b"]), file
        outcomes.add(originals == true)
        file.write_bytes(good)
    assert outcomes == {True, False}
