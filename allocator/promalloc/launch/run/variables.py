"""Decides which environment variables go with a job, which stay behind, and which promalloc sets itself."""

import os
import re
from collections.abc import Mapping

from promalloc.launch.env import RANK_VARIABLES

VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")
_LEASE_PATTERN = r"PROMALLOC_(LEASE|RUN|MEMBER|GROUP|PORTS|HEAD_ADDR|HEAD_PORT|TASK|RESTARTS|RESULT|REPORTS)"
_RANK_PATTERN = "|".join([*RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT"])
_TORCHRUN_PATTERN = (
    "PET_(NNODES|NODE_RANK|NPROC_PER_NODE|RDZV_BACKEND|RDZV_ID|MASTER_ADDR|MASTER_PORT|LOCAL_ADDR)"
)
_MPI_PATTERN = "(OMPI|PRTE)_MCA_(plm_[rs]sh_agent|plm_[rs]sh_no_tree_spawn|[op]rte_keep_fqdn_hostnames)"
_LAUNCHER_PATTERNS = {
    "env": f"{_RANK_PATTERN}|{_TORCHRUN_PATTERN}",
    "ray": "RAY_ADDRESS",
    "mpi": f"{_RANK_PATTERN}|{_MPI_PATTERN}|PROMALLOC_MPI_(START|AGENT)",
}
# A shell keeps these for itself, and bash fails if a script sets some of them.
_OF_A_SHELL = r"_|PWD|OLDPWD|SHLVL|PPID|E?UID|OPTIND|SHELLOPTS|BASH(OPTS|_VERSINFO)|LINES|COLUMNS"
# These are secrets, or describe the job that the caller itself may be running in.
_WITHHELD = re.compile(
    "|".join(["PROMALLOC_(TOKEN|NOTIFY)", _LEASE_PATTERN, *RANK_VARIABLES, *_GPU_VARIABLES, _OF_A_SHELL])
)
# These describe one machine or one login, so a job gets those of the place where it runs.
_OF_A_LOGIN = re.compile(
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|TMPDIR|TERM|TERMCAP|TMUX|TMUX_PANE|STY|WINDOW|WINDOWID"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|SESSION_MANAGER|KRB5CCNAME|GPG_TTY|GPG_AGENT_INFO"
    r"|INVOCATION_ID|JOURNAL_STREAM|NOTIFY_SOCKET|(SSH|SUDO|DBUS|VSCODE)_\w*|XDG_(RUNTIME_DIR|SESSION_\w*|SEAT|VTNR)"
)
_OF_AN_ACCOUNT = ("HOME", "USER", "LOGNAME", "SHELL", "XDG_RUNTIME_DIR")
_FOR_WRAPPERS = ("PATH", "XDG_STATE_HOME")


def reserved_reason(name: str, launcher: str) -> str | None:
    """Returns why the user may not set this variable for a job, or None if they may."""
    if name in _GPU_VARIABLES:
        return (
            "the lease decides which GPUs the job sees, and any other may be someone else's. "
            "Choose with --gpus, --gpu-model and --node"
        )
    if re.fullmatch(_LEASE_PATTERN, name):
        return "promalloc sets it for the job. Leave it out"
    if re.fullmatch(_OF_A_SHELL, name) and name not in ("LINES", "COLUMNS"):
        return "the shell on the node sets it. Leave it out"
    if re.fullmatch(_LAUNCHER_PATTERNS[launcher], name):
        advice = "Give torchrun the flag of that name" if name.startswith("PET_") else "Leave it out"
        return f"the {launcher} launcher sets it, so that the job's processes find each other. {advice}"
    return None


def inherited_variables() -> dict[str, str]:
    """Returns those of this process's variables that a job gets wherever it runs."""
    return {
        name: value
        for name, value in without_withheld(os.environ).items()
        if VARIABLE_NAME.fullmatch(name) and not _OF_A_LOGIN.fullmatch(name)
    }


def local_login_variables() -> dict[str, str]:
    """Returns what a shell on this machine starts with. It stands for the variables of a login by ssh."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _FOR_WRAPPERS or _OF_A_LOGIN.fullmatch(name)
    }


def for_a_runner() -> dict[str, str]:
    """Returns the variables that a runner starts with. It outlives this login, and serves later ones too."""
    kept = without_withheld(os.environ).items()
    return {name: value for name, value in kept if name in _OF_AN_ACCOUNT or not _OF_A_LOGIN.fullmatch(name)}


def without_withheld(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without the token, and without those of a job that the caller runs in."""
    return {name: value for name, value in variables.items() if not _WITHHELD.fullmatch(name)}
