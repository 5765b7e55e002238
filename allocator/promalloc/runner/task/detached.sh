# Runs a job that needs neither the runner nor a link to it. It follows wrapper.sh, and keeps these in $folder:
#   events      A named pipe for wrapper.sh's events. node.sh writes to it too.
#   wrapper     This process's id and start time. Whoever creates the file may start the job, so only one does.
#   log.OFFSET  The job's output, in segments.
#   status      Once the job has gone: the wrapper's exit code, the job's, and why the job was stopped.
#   result      What the job itself wrote there, if anything.
#   input, reports   For mpirun: the command for a daemon, and the commands that it wants started.

# A start that was delayed on its way must not happen, since its lease may have ended by now.
read -r boot </proc/sys/kernel/random/boot_id
read_clock
[ "$boot" = "$expected_boot" ] && [ "$now" -le "$start_by" ] && [ -p "$folder/events" ] || exit

start_time() {
    read -r stat </proc/$$/stat
    set -- ${stat##*") "}
    started_at=${20}
}
start_time
exec 7<>"$folder/events"
# The status gets its room now, so that it can be written even if the job fills the disk.
set -C
echo "$$ $started_at" >"$folder/wrapper" && printf '%80s' '' >"$folder/status" || exit
set +C
exec </dev/null >/dev/null 2>&1 # this tells node.sh that the job is taken

on_tick() { :; }

# Copies standard input to the log. dd writes each block at once, and stops after 256 reads.
keep_log() {
    trap : HUP INT TERM
    offset=0
    set --
    while :; do
        counts=$(LC_ALL=C dd bs=16384 count=256 2>&1 >>"$folder/log.$offset") || {
            # The disk is full. The job must not wait or die for that.
            counts=$(LC_ALL=C dd bs=16384 count=256 2>&1 >/dev/null) || break
            : >"$folder/log_has_gaps"
        }
        counts=${counts%% records in*}
        counts=${counts##*[!0-9+]} # now WHOLE+PARTIAL, with any warning before it cut off
        [ $(($counts)) = 256 ] || break
        size=$(wc -c <"$folder/log.$offset")
        [ "$size" -ge "$segment_size" ] || continue
        [ "$offset" = 0 ] || set -- "$@" "$offset"
        offset=$((offset + size))
        [ $# -lt "$last_segments" ] || { rm -f "$folder/log.$1"; shift; }
    done
    echo logged >&7
}

run_job() {
    trap : HUP INT TERM
    [ -z "$has_input" ] || exec <>"$folder/input"
    export PROMALLOC_RESULT="$folder/result"
    [ -z "$signal_filter" ] || export PROMALLOC_REPORTS="$folder/reports"
    start_job "$@" 4>&1 5>&1 >&7
    echo "exited $?" >&7
}

# Records the end, once the log is complete. A process that could not be killed may keep the log open.
finish() {
    outcome=$1 ticks=0
    while [ -z "$logged" ] && [ "$ticks" -lt 3 ] && read -r word _ <&7; do
        case $word in
            logged) logged=yes ;;
            tick) ticks=$((ticks + 1)) ;;
        esac
    done
    echo "$outcome ${exited:-137} ${cause:-exited}" 1<>"$folder/status"
    [ ! -p "$wake" ] || echo "${folder##*/}" 1<>"$wake"
    kill -KILL 0
}

[ -z "$limit_in" ] || echo "limit $limit_in" >&7
[ -z "$warn_in" ] || echo "warn $warn_in" >&7
(while kill -0 $$ && pause; do echo tick; done) >&7 &
starting=yes logged=
run_job "$@" | keep_log | { supervise <&7; finish $?; }
