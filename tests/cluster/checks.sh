#!/usr/bin/env bash
# What the files of checks share. A check is a function that fails if any of its commands does.

# Usage: check NAME WRAPPER...
# Runs this script again under WRAPPER, to call the function NAME in an empty directory.
check() {
    [[ $1 == *"${ONLY-}"* ]] || return 0
    local start=$SECONDS directory
    directory=$(mktemp -d)
    chmod 777 "$directory"
    if (cd "$directory" && "${@:2}" "$0" "$1") >"$directory/log" 2>&1; then
        echo "ok      ${0##*/}: ${1//_/ } ($((SECONDS - start)) s)"
    else
        echo "FAILED  ${0##*/}: ${1//_/ } (status $?, $((SECONDS - start)) s)"
        (cd "$directory" && shopt -s nullglob && tail -v -n 40 log ./*.json ./*.err) | sed 's/^/        /'
    fi
    rm -rf "$directory"
}

# If this script was run by `check`, calls that function and exits.
dispatch() {
    (($#)) || return 0
    set -E
    trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
    "$@"
    exit
}

# Usage: start ARGUMENTS PREFIX...
# Starts `railcast --json ARGUMENTS` as a rank under each PREFIX, both split at spaces. Rank R
# writes R.json and R.err, and its process is ranks[R].
start() {
    local prefix rank=0
    ranks=()
    for prefix in "${@:2}"; do
        # shellcheck disable=SC2086
        RAILCAST_RANK=$rank RAILCAST_WORLD_SIZE=$(($# - 1)) RAILCAST_TOKEN=cluster \
            $prefix railcast --json $1 >$rank.json 2>$rank.err &
        ranks[rank++]=$!
    done
}

# Waits for the ranks, and fails unless each has exited with STATUS.
finish() {
    local process status statuses=()
    for process in "${ranks[@]}"; do
        status=0
        wait "$process" || status=$?
        statuses+=("$status")
    done
    for status in "${statuses[@]}"; do
        ((status == $1)) || { echo "the ranks exited with ${statuses[*]}, not $1"; return 1; }
    done
}

job() { start "$@"; finish 0; }
failing_job() { start "$@"; finish 1; }

# Usage: cast MIB PREFIX...
# Casts a file of random bytes, and compares the copies.
cast() {
    head -c "$1M" /dev/urandom >source
    job 'cast source copy-{rank}' "${@:2}"
    local rank
    for rank in "${!ranks[@]}"; do
        cmp source "copy-$rank"
    done
}

# Usage: expect RANK FILTER JSON
# Fails unless jq's FILTER turns the output of RANK into JSON.
expect() {
    local found
    found=$(jq -c "$2" "$1.json")
    [[ $found == "$3" ]] || { echo "$2 of rank $1 is $found, not $3"; return 1; }
}

# Fails unless the arithmetic CONDITION holds, showing its figures.
holds() {
    (($1)) || { echo "it is not so that $1"; return 1; }
}

# Runs a command of Rust tests, and fails unless some ran.
rust_tests() {
    "$@" | tee tests.log
    grep -q 'test result: ok. [1-9]' tests.log
}
