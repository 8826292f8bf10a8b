"""What Claude Code needs of a restored session in order to resume it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from posixpath import basename, dirname, join

from msgspec.structs import replace

from agentstated.agents.claude import locations
from agentstated.agents.claude.slug import slug
from agentstated.agents.convention import follow
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.paths import moved

_SWEPT_ANCHORS = ("project", "memory", "config", "scratch", "temp")


def relocate(old: Layout, new: Layout, env: Mapping[str, str], same_user: bool) -> Layout:
    old_work, old_config, work = unescape(old.work), unescape(old.config), unescape(new.work)
    work_moved = bool(old_work) and work != old_work

    config = locations.CONVENTION.relocated(old, new, env, same_user)
    old_name = name = basename(unescape(old.project))
    given = env.get("CLAUDE_CODE_PROJECT_DIR_NAME", "") if env.get(locations.CONVENTION.variable) else ""
    if given.strip(".") and "/" not in given:
        name = given
    elif old_work and (work_moved or (config != old_config and not same_user)):
        name = slug(work)
    project = join(config, locations.PROJECTS, name) if config else unescape(old.project)

    memory = unescape(old.memory)
    if old_config and dirname(dirname(memory)) == join(old_config, locations.PROJECTS):
        holder = basename(dirname(memory))
        holder = name if holder == old_name or name == given else _main_tree_slug(holder, old_work, work)
        memory = join(config, locations.PROJECTS, holder, "memory")
    else:
        memory = follow(memory, old, new)

    temp, old_temp, scratch = "", unescape(old.temp), unescape(old.scratch)
    if old_temp:
        parent = next(locations.temp_parents(env), None)
        if same_user and not parent and new.uid == old.uid:
            temp = follow(old_temp, old, new)
        else:
            parent = parent or (follow(dirname(old_temp), old, new) if same_user else "/tmp")
            temp = join(parent, locations.temp_name(new.uid))
        if work_moved:
            scratch = moved(scratch, join(old_temp, slug(old_work)), join(old_temp, slug(work)))
        scratch = moved(scratch, old_temp, temp)

    project, memory, config, scratch, temp = map(escape, (project, memory, config, scratch, temp))
    return replace(new, project=project, memory=memory, config=config, scratch=scratch, temp=temp)


def _main_tree_slug(recorded: str, old_work: str, work: str) -> str:
    """Auto memory lies under the slug of the main work tree, which moves too if it holds `work`."""
    while slug(old_work) != recorded:
        if not basename(work) or basename(old_work) != basename(work):
            return recorded
        old_work, work = dirname(old_work), dirname(work)
    return slug(work)


def sessions_folder(layout: Layout) -> str:
    return dirname(unescape(layout.project))


def rival_transcripts(transcript: str, listing: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """The CLI prefers a transcript under its own slug, and finds none if two lie under others."""
    projects = dirname(dirname(transcript)).rstrip("/")
    return (f"{projects}/{name}/{basename(transcript)}" for name in listing(projects))


def is_swept(stored: str) -> bool:
    return stored.startswith(_SWEPT_ANCHORS)


def session_paths(session: str, layout: Layout) -> list[str]:
    project, config = unescape(layout.project), unescape(layout.config)
    paths = [f"{project}/{session}.jsonl", f"{project}/{session}"]
    # Not `dev-mods`, which holds code that the CLI loads.
    paths += [f"{config}/{name}/{session}" for name in ("file-history", "uploads")]
    paths += [f"{config}/{name}" for name in (locations.TASKS, "plans")]
    # A project's settings can name any folder as the auto memory's.
    memory, scratch = unescape(layout.memory), unescape(layout.scratch)
    if basename(memory) == "memory" and dirname(dirname(memory)) == dirname(project):
        paths.append(memory)
    if layout.temp and scratch.startswith(f"{unescape(layout.temp)}/"):
        paths.append(scratch)
    return paths
