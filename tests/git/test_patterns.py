import random
import subprocess

import pytest

from agentstated.git.patterns import IgnoreRules

PARTS = [
    *"aab/*?!. ",
    "*",
    "**",
    "/",
    "**/",
    "/**",
    "[ab]",
    "[!a]",
    "[a-c]",
    "[]a]",
    "[[:alpha:]]",
    "\\*",
    "\\ ",
    "[",
]
NAMES = ["a", "b", "ab", "ba", "aab", "a.b", "*", "a ", "c"]


@pytest.mark.parametrize("seed", range(3))
def test_random_patterns_ignore_what_git_ignores(sh, find, tmp_path, seed):
    chance, repo = random.Random(seed), tmp_path / "repo"
    sh("cd repo; git rm -q a")
    paths = set()
    for _ in range(150):
        path = repo.joinpath(*chance.choices(NAMES, k=chance.randint(2, 4)))
        if not path.exists() and not paths.intersection(path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            paths.add(path)
    for _ in range(60):
        # Against its manual, git reads stars after a pattern's leading plain text as if they began a name.
        lines = ("".join(chance.choices(PARTS, k=chance.randint(1, 5))) for _ in range(4))
        text = "\n".join(line for line in lines if "**" not in line.replace("/**", "/").removeprefix("**"))
        (repo / ".git/info/exclude").write_text(text)
        command = ["git", "ls-files", "-zoi", "--exclude-standard"]
        listed = subprocess.run(command, cwd=repo, check=True, capture_output=True, text=True).stdout
        checkout = find("repo")
        ours = {str(path.relative_to(repo)) for path in paths if checkout.ignored(str(path), False)}
        assert ours == set(listed.split("\0")[:-1]), text


def test_a_later_pattern_takes_a_file_back_out_of_a_folder():
    rules = IgnoreRules(["build/", "!build/keep", "[oops"])
    assert rules.covers("/build/deep/x", False) and not rules.covers("/build/keep", False)
    assert rules.malformed == ["[oops"]
