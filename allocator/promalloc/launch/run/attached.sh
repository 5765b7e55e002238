# Runs a job for as long as its link to `promalloc run` lasts. It follows wrapper.sh.
#
# It reads wrapper.sh's events from standard input, and these too:
#   go             Start the job.
#   beat           A heartbeat: the link is alive.
#   input SIZE     The next SIZE bytes are for the job's standard input. "input end" closes that.
# It writes these reports on standard error, each after the byte 0x01 and $marker:
#   ready          It is waiting for "go".
#   alive          A heartbeat, once a second.
#   taken          The job has accepted a block of input, so the next may be sent.
#   terminal       It is waiting for a login with a terminal to take the job.
#   exited STATUS  The job's command has exited.

# Move stdin, stdout and stderr to 3, 4 and 5, so that the shell's own messages, such as "Killed", stay out of
# the job's output.
exec 3<&0 4>&1 5>&2 </dev/null >/dev/null 2>&1

report() { printf '\001%s %s\n' "$marker" "$*" >&5; }

on_tick() {
    silent=$((silent + 1))
    [ "$silent" -le "$link_timeout" ] || stopping=yes outcome=$timed_out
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

# Hands the job to a second login, which has a terminal and runs terminal.sh. Returns the job's exit status.
start_in_terminal() {
    mkdir -m 700 "$terminal" 2>&5 && mkfifo "$terminal/job" "$terminal/events" 2>&5 || return 125
    report terminal
    printf '%s\n' "$terminal_script" >"$terminal/job"
    while read -r word value; do
        [ "$word" = started ] || return "$value"
        echo "started $value"
    done <"$terminal/events"
    return 129 # the terminal hung up
}

run_job() {
    become_helper
    if [ -n "$terminal" ]; then start_in_terminal; else start_job "$@"; fi
    status=$?
    report "exited $status"
    echo "exited $status"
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

starting=
events "$@" | supervise
outcome=$?
[ -z "$terminal" ] || rm -r "$terminal"
exit "$outcome"
