# Starts "$@" on a node, watches it, and ends all of its processes. It needs a POSIX shell, /proc, dd, grep
# and sleep. wrapper.py defines the variables and set_environment.
#
# The script that follows this one, attached.sh or the runner's detached.sh, defines on_tick and calls
# `supervise`. That reads these events from standard input, and descriptor 7 writes to the same stream:
#   tick            A second has passed.
#   started PID     The job's command has started.
#   exited STATUS   The job's command has exited.
#   signal NAME     Forward a signal to the job.
#   end NUMBER      Forward a terminating signal, and wait for the job with no time limit.
#   warn SECONDS    Forward $warning_signal after this time, in place of any earlier such event.
#   limit SECONDS   Stop the job after this time, in place of any earlier such event.
#   preempt SECONDS Forward $warning_signal or SIGTERM, and send SIGKILL after this time.
#   stop            Send SIGTERM to every process, and SIGKILL after $grace seconds.
#   kill            Send SIGKILL now.
# Once no process is left, `supervise` returns $clean_exit, or $timed_out if on_tick gave up on the link. It
# adds $killed to either if SIGKILL was needed.

# Sleeps for a second with the descriptors closed, so that it cannot keep the link open.
pause() { sleep 1 </dev/null >/dev/null 3<&- 4>&- 5>&- 7>&-; }
every_second() { while pause; do "$@"; done; }

# Makes this subshell survive signals, and registers it to be killed at the end. $1 names the list to join.
become_helper() {
    trap : HUP INT TERM PIPE
    read -r self _ </proc/self/stat
    echo "${1:-helpers} $self" >&7
}

# Sets $now to the hundredths of a second since the boot. Setting the clock does not change that.
read_clock() {
    read -r now _ </proc/uptime
    now=${now%.*}${now#*.}
}

# Moves this subshell to the job's directory, and makes its descendants the job's.
enter_job() {
    [ -z "$job_umask" ] || umask "$job_umask"
    if ! cd "$directory" 2>/dev/null; then
        [ -z "$needs_directory" ] || { printf 'promalloc: the directory %s is gone\n' "$directory" >&2; exit 125; }
        cd 2>/dev/null
        printf 'promalloc: no directory %s here, so the job starts in %s\n' "$directory" "$PWD" >&2
    fi
    # Tag the job in two ways that descendants inherit: a variable, and the limit on file locks. The limit
    # survives in programs that overwrite their environment, and Linux does not enforce it.
    export PROMALLOC_RUN="$tag"
    { ulimit -S -x "$tag" || ulimit -S -w "$tag"; } 2>/dev/null
}

# Starts the job with its output on descriptors 4 and 5, and writes "started" on standard output. Call it in
# the foreground, because a shell starts background commands with SIGINT ignored.
start_job() (
    exec 6>&1 >&4 2>&5 3<&- 4>&- 5>&- 7>&-
    enter_job
    set -- $(command -v setsid) /bin/sh -c 'echo "started $$" >&6 && exec "$@" 6>&-' promalloc "$@"
    set_environment # last, because the job's variables may have the same names as ours
    exec "$@"
)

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

# Sends the warning signal, or stops the job, if the time for that has come.
check_time() {
    [ -n "$warn_at$ends_at" ] && [ -z "$stopping$exited" ] || return
    read_clock
    if [ -n "$warn_at" ] && [ "$now" -ge "$warn_at" ]; then signals="$signals $warning_signal" warn_at=; fi
    if [ -n "$ends_at" ] && [ "$now" -ge "$ends_at" ]; then stopping=yes cause=time_limit; fi
}

# Handles events until the job is gone or its grace period is over. It never writes, so it cannot block.
# It leaves the job's exit status in $exited, and in $cause why the job was stopped, if it was.
watch() {
    waited=0 stopping= exited= cause= exit_requested= sent_term= leader= signals= end_signal= ending=
    warn_at= ends_at=
    while :; do
        read -r word value || { stopping=yes word=tick; sleep 1; }
        case $word in
            helpers) helpers="$helpers $value" ;;
            feeder) feeder=$value ;;
            logged) logged=yes ;;
            started) leader=$value starting= ;;
            signal) signals="$signals $value" ;;
            end) end_signal=$value exit_requested=yes ;;
            exited) exited=$value starting=; [ -n "$exit_requested" ] || stopping=yes ;;
            warn) read_clock; warn_at=$((now + 100 * value)) ;;
            limit) read_clock; ends_at=$((now + 100 * value)) ;;
            beat) silent=0 ;;
            preempt)
                [ -n "$stopping$exited" ] ||
                    signals="$signals ${warning_signal:-TERM}" grace=$value cause=preempted stopping=yes sent_term=yes
                ;;
            stop) [ -n "$stopping$exited" ] || cause=stopped; stopping=yes ;;
            kill) return ;;
            tick)
                [ -z "$stopping" ] || waited=$((waited + 1))
                on_tick
                check_time
                kill -0 $$ || stopping=yes
                ;;
        esac
        deliver_signals
        [ -n "$stopping$exited" ] || continue
        [ "$waited" -le "$grace" ] || return
        [ -z "$starting" ] || continue # it has no process yet, but is about to
        find_job || return
        [ -z "$stopping" ] && is_ending && continue
        [ -n "$sent_term" ] || { kill -TERM $pids; kill -CONT $pids; }
        sent_term=yes
    done
}

# Waits for the job, kills whatever is left of it, and returns the wrapper's exit code.
supervise() {
    trap : HUP INT TERM
    helpers= feeder= silent=0 outcome=$clean_exit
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
    grep -q -s "^Max file locks" /proc/self/limits || return 1 # or find_job proved nothing
    [ "$tries" = 0 ] || outcome=$((outcome + killed))
    return "$outcome"
}
