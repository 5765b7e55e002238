# Runs "$@" on a node, and ends all of its processes when it exits or `promalloc run` goes away.
# It needs a POSIX shell, /proc, dd, grep and sleep. wrapper.py defines the variables and set_environment.
#
# It reads these commands from standard input:
#   go             Start the job.
#   beat           A heartbeat: the link is alive.
#   input SIZE     The next SIZE bytes are for the job's standard input. "input end" closes that.
#   signal NAME    Forward a signal to the job.
#   end NUMBER     Forward a terminating signal, and wait for the job with no time limit.
#   stop           Send SIGTERM to every process, and SIGKILL after $grace seconds.
#   kill           Send SIGKILL now.
# It writes these reports on standard error, each after the byte 0x01 and $marker:
#   ready          It is waiting for "go".
#   alive          A heartbeat, once a second.
#   taken          The job has accepted a block of input, so the next may be sent.
#   exited STATUS  The job's command has exited.
# Once no process is left, it exits with $clean_exit, or with $timed_out if the heartbeats had stopped.
# It adds $killed to either if SIGKILL was needed.

# Move stdin, stdout and stderr to 3, 4 and 5, so that the shell's own messages, such as "Killed", stay out of
# the job's output. Descriptor 7 is the event stream that `watch` reads.
exec 3<&0 4>&1 5>&2 </dev/null >/dev/null 2>&1

report() { printf '\001%s %s\n' "$marker" "$*" >&5; }

# Sleeps for a second with the descriptors closed, so that it cannot keep the link open.
pause() { sleep 1 </dev/null >/dev/null 3<&- 4>&- 5>&- 7>&-; }
every_second() { while pause; do "$@"; done; }

# Makes this subshell survive signals, and registers it to be killed at the end. $1 names the list to join.
become_helper() {
    trap : HUP INT TERM PIPE
    read -r self _ </proc/self/stat
    echo "${1:-helpers} $self" >&7
}

copy_bytes() { dd bs="$1" count=1 iflag=fullblock 3<&- 4>&- 5>&- 7>&-; }

# Sends input to feed_input, and every other command to the event stream.
read_commands() {
    become_helper
    while read -r word value; do
        if [ "$word" != input ]; then
            echo "$word $value" >&7
            continue
        fi
        echo "$value"
        if [ "$value" != end ] && ! copy_bytes "$value"; then
            echo "promalloc: standard input cannot be passed on: this node needs dd with iflag=fullblock" >&5
            break
        fi
        echo beat >&7
    done
    echo stop >&7
}

# Feeds the job's standard input. dd reads a whole block before it writes, and the next block is sent only
# after "taken". So a job that does not read its input stalls only this function, and never the commands.
feed_input() {
    become_helper feeder
    while read -r size; do
        if [ "$size" = end ]; then exec >/dev/null; else copy_bytes "$size" && report taken; fi
    done
    # Keep the pipe open. If the link broke, EOF would make truncated input look complete.
    while kill -0 $$; do pause; done
}

# Runs in the foreground, because a shell starts background commands with SIGINT ignored.
start_job() (
    exec 6>&1 >&4 2>&5 3<&- 4>&- 5>&- 7>&-
    if ! cd "$directory" 2>/dev/null; then
        printf 'promalloc: no directory %s here, so the job starts in %s\n' "$directory" "$PWD" >&2
    fi
    # Tag the job in two ways that descendants inherit: a variable, and the limit on file locks. The limit
    # survives in programs that overwrite their environment, and Linux does not enforce it.
    export PROMALLOC_RUN="$tag"
    { ulimit -S -x "$tag" || ulimit -S -w "$tag"; } 2>/dev/null
    set -- $(command -v setsid) /bin/sh -c 'echo "started $$" >&6 && exec "$@" 6>&-' promalloc "$@"
    set_environment # last, because the job's variables may have the same names as ours
    exec "$@"
)

run_job() {
    become_helper
    start_job "$@"
    report "exited $?"
    echo exited
}

# Merges the commands, a clock and the job's exit into one stream, as `read` has no timeout.
events() {
    exec 7>&1
    become_helper
    every_second echo tick &
    clock=$!
    every_second report alive &
    echo "helpers $clock $!"
    report ready
    while read -r line <&3 || line=stop; [ "$line" != go ]; do
        echo "$line"
        [ "$line" != stop ] || return
    done
    read_commands <&3 | feed_input | run_job "$@"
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

# Sets $targets to the processes that get signals: the job's process group or, if $signal_filter is set, those
# with that text in their environment. Sets $ending to the targets that do not ignore signal number $1.
find_targets() {
    targets= ending= mask=$((1 << ($1 - 1)))
    find_job
    for pid in $pids; do
        read -r stat <"/proc/$pid/stat" || continue
        set -- ${stat##*") "}
        if [ -n "$signal_filter" ]; then
            grep -q -s "$signal_filter" "/proc/$pid/environ" || continue
        elif [ "$3" != "$leader" ] && [ "$pid" != "$leader" ]; then
            continue
        fi
        targets="$targets $pid"
        [ $((${31} & mask)) != 0 ] || ending="$ending $pid"
    done
}

forward_signal() {
    if [ -n "$signal_filter" ]; then
        kill -"$1" $targets
    else
        kill -"$1" -"$leader" || kill -"$1" "$leader"
    fi
}

# Forwards the pending signals, once the job has started.
deliver_signals() {
    [ -n "$leader" ] || return
    for name in $signals; do
        [ -z "$signal_filter" ] || { earlier=$ending; find_targets 1; ending=$earlier; }
        forward_signal "$name"
    done
    [ -z "$end_signal" ] || { find_targets "$end_signal"; forward_signal "$end_signal"; }
    signals= end_signal=
}

# Succeeds if a process that was asked to exit is still running. It may outlive the shell that started it.
is_ending() {
    for pid in $ending; do
        case "$pids " in *" $pid "*) return 0 ;; esac
    done
    return 1
}

# Handles events until the job is gone or its grace period is over. It never writes, so it cannot block.
watch() {
    silent=0 waited=0 stopping= exited= exit_requested= sent_term= leader= signals= end_signal= ending=
    while :; do
        read -r word value || { stopping=yes word=tick; sleep 1; }
        case $word in
            helpers) helpers="$helpers $value" ;;
            feeder) feeder=$value ;;
            started) leader=$value ;;
            signal) signals="$signals $value" ;;
            end) end_signal=$value exit_requested=yes ;;
            exited) exited=yes; [ -n "$exit_requested" ] || stopping=yes ;;
            beat) silent=0 ;;
            stop) stopping=yes ;;
            kill) return ;;
            tick)
                silent=$((silent + 1))
                [ -z "$stopping" ] || waited=$((waited + 1))
                [ "$silent" -le "$link_timeout" ] || stopping=yes outcome=$timed_out
                kill -0 $$ || stopping=yes
                ;;
        esac
        deliver_signals
        [ -n "$stopping$exited" ] || continue
        [ "$waited" -le "$grace" ] && find_job || return
        [ -z "$stopping" ] && is_ending && continue
        [ -n "$sent_term" ] || { kill -TERM $pids; kill -CONT $pids; }
        sent_term=yes
    done
}

# Waits for the job, kills whatever is left of it, and returns the wrapper's exit code.
supervise() {
    trap : HUP INT TERM
    helpers= feeder= outcome=$clean_exit
    watch
    exec </dev/null # closes the event stream, so that the job can no longer start
    [ -z "$helpers" ] || kill -KILL $helpers
    # A killed process can stay inside a GPU driver call for a long time, so keep checking.
    tries=0
    while find_job; do
        kill -KILL $pids
        tries=$((tries + 1))
        [ "$tries" -le 100 ] || return 1
        sleep 0.2 || sleep 1
    done
    [ -z "$feeder" ] || kill -KILL "$feeder" # only now, or the job would have seen EOF
    grep -q -s "^Max file locks" /proc/[0-9]*/limits || return 1 # without /proc, find_job proved nothing
    [ "$tries" = 0 ] || outcome=$((outcome + killed))
    return "$outcome"
}

events "$@" | supervise
