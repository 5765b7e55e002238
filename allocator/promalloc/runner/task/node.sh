# The runner's shell on one node. It follows wrapper.sh, and node.py then calls these functions, one line at a
# time. Each takes the name of a part's folder first; detached.sh describes what is in there.
#
# Standard output carries the replies. Standard error carries the name of each part that has just ended.

exec 5>&2 2>/dev/null
case $XDG_STATE_HOME in /*) root=$XDG_STATE_HOME ;; *) root=$HOME/.local/state ;; esac
root=$root/promalloc/tasks/$runner_id
wake=$root/wake-$link_id
read -r boot </proc/sys/kernel/random/boot_id

# Prints nothing, or else why this node cannot run jobs.
make_root() {
    command -v setsid >/dev/null || { echo "it has no setsid"; return 1; }
    (umask 077; mkdir -p "$root" && chmod 700 "$root") 2>&1 || return
    # A runner that is killed just after `prepare` never hears of that folder again.
    find "$root" -mindepth 1 -maxdepth 1 -type d -mtime +30 | while read -r folder; do
        [ -e "$folder/wrapper" ] || rm -r "$folder"
    done
}

# Passes on what wrappers write to $wake. This shell is that pipe's lasting writer, so cat ends with it.
report_ends() {
    [ -p "$wake" ] || mkfifo "$wake" 2>&1 || return
    exec 8<>"$wake"
    cat <"$wake" >&5 5>&- 8>&- &
}

# Prints the reasons to expect trouble with a job whose directory is $1.
check() {
    [ -d "$1" ] || echo no_directory
    login1=org.freedesktop.login1
    [ -z "$XDG_SESSION_ID" ] ||
        [ "$(busctl --timeout=2 get-property $login1 /org/freedesktop/login1 $login1.Manager KillUserProcesses)" != "b true" ] ||
        echo kills_at_logout
}

# Makes a part's folder with its named pipes, and prints the boot id and the clock.
prepare() {
    folder=$root/$1
    shift
    [ -p "$folder/events" ] || {
        mkdir -p "$folder" && mkfifo ${1:+"$folder/input"} "$folder/events"
    } 2>&1 || return
    read_clock
    echo "$boot $now"
}

# Runs the definitions in $2 and detached.sh, in a session of their own, with $3 as the command line's tag.
# The second setsid leads a session, so it forks. Unlike `&`, that leaves SIGINT as it is.
start() {
    folder=$root/$1
    : "$(printf '{\nfolder=$1 wake=$2\n%s%s}\n' "$2" "$detached_script" |
        setsid setsid /bin/sh -s -- "$folder" "$wake" "$3" 5>&- 8>&-)"
}

# Sets $state for the part in $folder, which was prepared in the boot $1 and has the tag $2.
find_state() {
    state=missing pid= wrapper_start=
    [ -d "$folder" ] || return
    read -r pid wrapper_start <"$folder/wrapper"
    tag=$2 stat=
    [ "$1" != "$boot" ] || read -r stat <"/proc/$pid/stat"
    # The status is read last, because a wrapper writes it just before it goes.
    if read -r status <"$folder/status"; then state="ended $status"
    elif [ "$pid" = never ]; then state=abandoned
    elif [ "$1" != "$boot" ]; then state=rebooted
    elif [ -z "$pid" ]; then state=prepared
    else
        set -- ${stat##*") "}
        state=running
        [ "$1" != Z ] && [ "${20}" = "$wrapper_start" ] && return
        # Its wrapper was killed, so nothing else would ever end the job.
        if find_job; then kill -KILL $pids; else state=vanished; fi
    fi
}

# Prints a line with the clock and the folder's files, a line with the state, and then the log segment $4
# from the byte $5 on.
poll() {
    folder=$root/$1
    find_state "$2" "$3"
    read_clock
    printf %s "$now"
    for file in "$folder"/*; do printf ' %s' "${file##*/}"; done
    printf '\n%s\n' "$state"
    [ ! -s "$folder/log.$4" ] || dd if="$folder/log.$4" iflag=skip_bytes,fullblock skip="$5" bs="$chunk_size" count=1
}

# Prints the start of one of the folder's files.
show() { [ ! -f "$root/$1/$2" ] || dd if="$root/$1/$2" iflag=fullblock bs="$3" count=1; }

# Writes the line $3 to the named pipe $2. Opening it for reading too means that this never blocks.
tell() { [ ! -p "$root/$1/$2" ] || printf '%s\n' "$3" 1<>"$root/$1/$2"; }

# Stops a part, or makes sure that it never starts.
stop() {
    (set -C; echo never >"$root/$1/wrapper") || tell "$1" events stop
}

remove() { rm -rf "${root:?}/${1:?}"; }
