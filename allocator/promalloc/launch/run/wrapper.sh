# Runs "$@" on a node, and ends all of its processes when it exits or `promalloc run` goes away.
# It needs a POSIX shell, /proc, grep and sleep. wrapper.py sets the variables, and defines set_environment.
#
# Reads lines:    go, beat, signal NAME, stop, kill
# Writes, on standard error and after $marker:    ready, alive, exited STATUS
# Exits with $all_gone or $unheard if no process is left.

# The shell's own reports, such as "Killed", are not the job's output.
exec 3<&0 4>&1 5>&2 </dev/null >/dev/null 2>&1

say() { printf '%s %s\n' "$marker" "$*" >&5; }

# Repeats a command each second. sleep must not keep the link open.
every_second() { while sleep 1 >/dev/null 3<&- 4>&- 5>&-; do "$@"; done; }

# Runs in the foreground, because a shell starts background commands with SIGINT ignored.
start_job() (
    exec 6>&1 >&4 2>&5 3<&- 4>&- 5>&-
    if ! cd "$directory" 2>/dev/null; then
        printf 'promalloc: no directory %s here, so the job starts in %s\n' "$directory" "$PWD" >&2
    fi
    own_session=$(command -v setsid)
    set_environment
    # Two marks that children inherit, whatever their parent, group or session. Some programs overwrite their
    # environment; the limit on file locks outlasts that, and Linux does not enforce it.
    export PROMALLOC_RUN="$tag"
    { ulimit -S -x "$tag" || ulimit -S -w "$tag"; } 2>/dev/null
    exec $own_session /bin/sh -c 'echo "started $$" >&6 && exec "$@" 6>&-' promalloc "$@"
)

# Merges the commands, a clock and the job's exit into one stream, as `read` has no timeout.
events() {
    trap : HUP INT TERM PIPE
    read -r self _ </proc/self/stat
    every_second echo tick &
    clock=$!
    every_second say alive &
    echo "helpers $self $clock $!"
    say ready
    while read -r line <&3 || line=stop; [ "$line" != go ]; do
        echo "$line"
        [ "$line" != stop ] || return
    done
    { while read -r line; do echo "$line"; done; echo stop; } <&3 &
    echo "helpers $!"
    start_job "$@"
    say "exited $?"
    echo stop
}

# Sets $pids to the job's live processes, and fails if there are none.
find_job() {
    pids=
    for file in $(LC_ALL=C grep -l -s -e "^Max file locks  *$tag " -e "PROMALLOC_RUN=$tag" \
        /proc/[0-9]*/limits /proc/[0-9]*/environ); do
        file=${file%/*}
        read -r stat <"$file/stat" || continue
        set -- ${stat##*") "}
        [ "$1" = Z ] && [ "${18}" -le 1 ] && continue # a zombie with no threads left holds nothing
        case "$pids " in *" ${file#/proc/} "*) ;; *) pids="$pids ${file#/proc/}" ;; esac
    done
    [ -n "$pids" ]
}

# Returns when the job has gone, or its grace is over. It writes nothing, so a full link cannot block it.
watch() {
    silent=0 stopping= waited=0 warned= leader= pending=
    while :; do
        read -r word value || { stopping=yes word=tick; sleep 1; }
        case $word in
            helpers) helpers="$helpers $value" ;;
            started) leader=$value ;;
            signal) pending=$value ;;
            beat) silent=0 ;;
            stop) stopping=yes ;;
            kill) return ;;
            tick)
                silent=$((silent + 1))
                [ -z "$stopping" ] || waited=$((waited + 1))
                [ "$silent" -le "$link_timeout" ] || stopping=yes outcome=$unheard
                kill -0 $$ || stopping=yes
                ;;
        esac
        if [ -n "$leader" ] && [ -n "$pending" ]; then
            kill -"$pending" -"$leader" || kill -"$pending" "$leader"
            pending=
        fi
        [ -n "$stopping" ] || continue
        [ "$waited" -le "$grace" ] && find_job || return
        [ -n "$warned" ] || { kill -TERM $pids; kill -CONT $pids; }
        warned=yes
    done
}

supervise() {
    trap : HUP INT TERM
    helpers= outcome=$all_gone
    watch
    exec </dev/null # from here on no job can start, as it could not report its start
    [ -z "$helpers" ] || kill -KILL $helpers
    # A process may take long to leave a GPU driver.
    tries=0
    while find_job; do
        kill -KILL $pids
        tries=$((tries + 1))
        [ "$tries" -le 100 ] || return 1
        sleep 0.2 || sleep 1
    done
    grep -q -s "^Max file locks" /proc/[0-9]*/limits || return 1 # a search that cannot work proves nothing
    return "$outcome"
}

events "$@" | supervise
