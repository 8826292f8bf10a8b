# What a turn's script calls. It runs in the container, in busybox's shell, with the test's folder at /rig.

export GIT_AUTHOR_NAME=agent GIT_AUTHOR_EMAIL=agent@example.com GIT_AUTHOR_DATE='1700000000 +0000'
export GIT_COMMITTER_NAME=agent GIT_COMMITTER_EMAIL=agent@example.com GIT_COMMITTER_DATE='1700000000 +0000'

# Wait until the test has opened and closed this FIFO.
pause() { read -r _ < "/rig/$turn/$1"; }

await_restore() { until [ -e /tmp/.agentstated-restored ]; do usleep 20000; done; }

# Record the files and what git says, and change neither.
look() {
    tar -cf "/rig/$turn/$1.tar" .
    {
        [ ! -e "$transcript" ] || cat "$transcript"
        if [ -e .git ]; then
            # With an index that seems older than every file, git compares contents and not times.
            cp .git/index /rig/index && touch -d @1 /rig/index
            GIT_INDEX_FILE=/rig/index git --no-optional-locks status --porcelain=v2 --branch -uall
            git log --all --topo-order --format='%H %D: %s'
            [ ! -e .git/logs/refs/stash ] || git stash list --format='%H %gs'
            [ ! -e .git/MERGE_HEAD ] || echo merging
            git fsck --connectivity-only --no-dangling
        fi
    } > "/rig/$turn/$1.txt" 2>&1
}

edit_unseen() {
    [ -f "$1" ] && [ -s "$1" ] && touch -r "$1" /rig/time && printf %s "$2" 1<> "$1" && touch -r /rig/time "$1"
}

swap() { mv -T "$1" .swapped && { mv -T "$2" "$1"; mv -T .swapped "$2"; }; }

# The first argument is a test of the type, because a folder with a file's mode could not be listed.
set_mode() { [ "$1" "$3" ] && chmod "$2" "$3"; }

# By design, credential files and dependency folders are stored only if git tracks them.
track_excluded_names() {
    set -- ! -path './.git/*' \( -path '*/node_modules*' -o -path '*/.npmrc*' -o -path '*/.env.test*' \)
    [ -n "$(find . "$@")" ] || return 0
    find . "$@" -type d -exec chmod u+w {} +
    find . "$@" ! -type d -exec git --literal-pathspecs add -f {} +
    find . -depth "$@" -type d -exec sh -c 'for d; do rmdir "$d" 2>&- || chmod u+w "${d%/*}" && rmdir "$d" 2>&-; done' sh {} +
}
