# Runs a job in a login that has a terminal. It follows wrapper.sh, and $0 is the folder of attached.sh, which
# watches the job and ends it.

exec 8>"$0/events"
trap : INT QUIT # Ctrl-C reaches this shell too
(
    enter_job
    read -r self _ </proc/self/stat
    echo "started $self" >&8 || exit
    set_environment
    exec "$@" 8>&-
)
echo "exited $?" >&8
