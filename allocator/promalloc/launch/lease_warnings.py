"""Words the warnings that the holder of a running lease is given, from the lease's JSON."""

from typing import Any

from promalloc.model.units import format_size

Json = dict[str, Any]

RESOURCE_WORDS = {"vram": "GPU memory", "memory": "RAM", "cpus": "CPU", "gpus": "GPU capacity"}


def usage_warnings(lease: Json) -> dict[tuple[object, ...], str]:
    """Returns the warnings to show a lease's holder, such as that another process is on its GPUs.

    A warning keeps its key while its cause lasts, so a caller can show each one only once.
    """
    warnings: dict[tuple[object, ...], str] = {}
    for each in lease.get("intruders") or ():
        warnings["intruder", each["gpu"], each["user"], each["lease"]] = (
            f"{_gpu_name(each)} belongs to this lease, but {_owner(each)} has {_processes(each)} on it."
        )
    for each in lease.get("trespasses") or ():
        warnings["trespass", each["gpu"], each["lease"]] = (
            f"This lease or its user has {_processes(each)} on {_gpu_name(each)}, which belongs to "
            f"{_owner(each)}. Use only the GPUs in the lease's CUDA_VISIBLE_DEVICES."
        )
    for resource, ratio in (lease.get("overuse") or {}).items():
        name = RESOURCE_WORDS.get(resource, resource)
        use = f"{ratio:g} times the {name} that it was granted" if ratio else f"{name} but was granted none"
        warnings["overuse", resource] = (
            f"This lease uses {use}, which can harm other jobs. Use less, or ask for more."
        )
    for each in lease.get("warnings") or ():
        warnings[each["kind"], lease["reclaim_at"] if each["kind"] == "reclaim" else None] = each["detail"]
    for member in lease["members"]:
        if member.get("state") == "lost":
            warnings["lost", member["id"]] = (
                f"{member['id']} is lost: its node {member['node']} has rebooted."
            )
    return warnings


def _gpu_name(use: Json) -> str:
    return f"GPU {use['index']} of {use['node']}"


def _owner(use: Json) -> str:
    user = f"user {use['user']}" if use["user"] else "an unknown user"
    return f"{user} (lease {use['lease']})" if use["lease"] else user


def _processes(use: Json) -> str:
    count = "1 process" if use["processes"] == 1 else f"{use['processes']} processes"
    return f"{count} using {format_size(use['vram_bytes'])}" if use["vram_bytes"] else count
