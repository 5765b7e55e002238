"""Defines the metric names and other constants that the exporter and the allocator share.

The comments give each metric's labels, and `help_texts` has its help text. A reading that cannot be taken is
left out, never reported as zero. This module imports nothing, so that any code can use it.
"""

DEFAULT_PORT = 10835
# The ports that leases may be given: from torchrun's default up to the start of Linux's ephemeral range.
JOB_PORTS = range(29500, 32768)
# The Xid errors (the NVIDIA driver's error codes) after which NVIDIA always calls for a reset or a repair.
HARDWARE_XIDS = "46,48,62,64,74,79,95,109,110,119,120,136,140,143,155,156,158"
MPS_SERVER = "nvidia-cuda-mps-server"
# Helpers may hold this fraction of a GPU's memory, so that a job cannot hide behind a helper's name.
MAX_HELPER_SHARE = 0.25
# Helpers are programs that keep a GPU open without making it busy. Each entry is a file name or a glob.
# No entry may be a name that someone is likely to give to a job.
HELPER_PROGRAMS = (
    # Display servers, compositors and login screens
    *("X", "Xorg", "Xorg.bin", "Xwayland", "gnome-shell", "mutter*", "kwin", "kwin_*", "sway", "Hyprland"),
    *("weston", "labwc", "niri", "wayfire", "cosmic-*", "cinnamon", "xfwm4", "marco", "picom", "compiz"),
    *("budgie-wm", "gala", "gamescope*", "sddm-greeter*", "kscreenlocker_greet", "hyprlock", "hyprpaper"),
    # The rest of a desktop
    *("gnome-*", "gsd-*", "gjs", "nautilus", "snapd-desktop-integration", "xdg-desktop-portal*"),
    *("plasmashell", "plasma-keyboard", "plasma-discover", "kded[56]", "ksmserver", "krunner", "kaccess"),
    *("kdeconnectd", "polkit-*", "org_kde_*", "xwaylandvideobridge", "maliit-keyboard", "nvidia-settings"),
    # Terminals and browsers, which draw with the GPU
    *("alacritty", "kitty", "ghostty", "wezterm-gui", "ptyxis", "kgx", "konsole", "firefox", "firefox-*"),
    *("thunderbird", "chrome", "chromium", "chromium-browser", "msedge", "brave", "slack", "steamwebhelper"),
    # Remote desktops
    *("Xvnc", "Xdcv", "dcvagent", "nxnode.bin", "sunshine", "rustdesk"),
    # NVIDIA's daemons
    *(MPS_SERVER, "nvidia-persistenced", "nvidia-powerd", "nv-hostengine", "nv-fabricmanager"),
)

MDNS_SERVICE = "_promalloc._tcp.local."
MDNS_NODE_KEY = "node"  # in the TXT record

# A process is tagged with a lease's id by this variable or this argument. Its descendants inherit the tag.
LEASE_VARIABLE = "PROMALLOC_LEASE"
LEASE_ARGUMENT_PREFIX = "--promalloc-lease="

# The core metrics, which are all that the allocator needs to use a node.
NODE_INFO = "promalloc_node_info"  # {node,address,arch,version}
COLLECTOR_SUCCESS = "promalloc_collector_success"  # {collector}
CPU_CORES = "promalloc_cpu_cores"
CPU_USED = "promalloc_cpu_used_cores"  # mean over the last minute
MEMORY_TOTAL = "promalloc_memory_total_bytes"
MEMORY_AVAILABLE = "promalloc_memory_available_bytes"
GPU_INFO = "promalloc_gpu_info"  # {uuid,index,model}
GPU_HEALTHY = "promalloc_gpu_healthy"  # {uuid}, as are all other GPU series
GPU_MEMORY_TOTAL = "promalloc_gpu_memory_total_bytes"
GPU_MEMORY_USED = "promalloc_gpu_memory_used_bytes"
GPU_MEMORY_FREE = "promalloc_gpu_memory_free_bytes"
GPU_UTILIZATION = "promalloc_gpu_utilization_ratio"

# Host
NODE_LABEL = "promalloc_node_label"  # {key,value}
NODE_WITHDRAWN = "promalloc_node_withdrawn"  # {reason}; only while its owner has withdrawn it
BOOT_TIME = "promalloc_boot_time_seconds"
CPU_INFO = "promalloc_cpu_info"  # {model}
CPU_LOAD = "promalloc_cpu_load1"
DISK_TOTAL = "promalloc_disk_total_bytes"
DISK_FREE = "promalloc_disk_free_bytes"
RESIDENT_INFO = "promalloc_resident_info"  # {model}
UNREADABLE_GPUS = "promalloc_unreadable_gpus"  # {vendor}; left out if there are none
LISTENING_PORTS_INFO = "promalloc_listening_ports_info"  # {ports}

# GPU
GPU_FAULT = "promalloc_gpu_fault"  # {uuid,reason}
GPU_COMPUTE_PROCESSES = "promalloc_gpu_compute_processes"  # helper programs are not counted
GPU_HELPER_MEMORY = "promalloc_gpu_helper_memory_bytes"  # only where helper programs hold some
GPU_COMPUTE_MODE = "promalloc_gpu_compute_mode"  # NVML's number; only where it is not 0, the default
GPU_MPS_ENABLED = "promalloc_gpu_mps_enabled"  # only on a GPU that processes share through MPS
GPU_COHERENT_MEMORY = "promalloc_gpu_coherent_memory"  # only where Linux may keep its cache in GPU memory
GPU_TEMPERATURE = "promalloc_gpu_temperature_celsius"
GPU_COMPUTE_CAPABILITY = "promalloc_gpu_compute_capability"
GPU_UNIFIED_MEMORY = "promalloc_gpu_unified_memory"  # only on a GPU that shares the host's RAM
GPU_NUMA_NODE = "promalloc_gpu_numa_node"
GPU_NVLINK_INFO = "promalloc_gpu_nvlink_info"  # {uuid,peers}: the peers' indices, as "1,2,3"
GPU_MIG_ENABLED = "promalloc_gpu_mig_enabled"  # only on a GPU in MIG mode

# MIG slices have series of their own, so that a sum over GPUs counts nothing twice.
MIG_INFO = "promalloc_mig_info"  # {uuid,parent,gpu_instance,profile,model}
MIG_MEMORY_TOTAL = "promalloc_mig_memory_total_bytes"  # {uuid}, as are the three below
MIG_MEMORY_USED = "promalloc_mig_memory_used_bytes"
MIG_MEMORY_FREE = "promalloc_mig_memory_free_bytes"
MIG_COMPUTE_PROCESSES = "promalloc_mig_compute_processes"

# Usage, by {user,lease}. `lease` is empty for untagged processes, `user` where the owner is unknown.
USAGE_PROCESSES = "promalloc_usage_processes"
USAGE_CPU = "promalloc_usage_cpu_cores"  # over the same minute as CPU_USED
USAGE_MEMORY = "promalloc_usage_memory_bytes"
# These two are served only for untagged processes, to help tell whether they belong to a lease.
USAGE_GPU_JOB_CPU = "promalloc_usage_gpu_job_cpu_cores"  # the part of USAGE_CPU that GPU jobs use
USAGE_WORK_AGE = "promalloc_usage_newest_work_age_seconds"  # ignores GPU jobs and idle logins
# Usage by compute processes, by {uuid,user,lease}. `uuid` is a GPU's or a MIG slice's.
USAGE_GPU_PROCESSES = "promalloc_usage_gpu_processes"
USAGE_GPU_MEMORY = "promalloc_usage_gpu_memory_bytes"
USAGE_GPU_AGE = "promalloc_usage_gpu_oldest_process_age_seconds"  # an age, as clocks may differ

# These are only for people and dashboards.
COLLECTOR_DURATION = "promalloc_collector_duration_seconds"  # {collector}
PLATFORM_INFO = "promalloc_platform_info"  # {system,release}
GPU_DRIVER_INFO = "promalloc_gpu_driver_info"  # {driver_version,cuda_version}
GPU_POWER = "promalloc_gpu_power_watts"
GPU_POWER_LIMIT = "promalloc_gpu_power_limit_watts"
GPU_CLOCK = "promalloc_gpu_clock_hertz"  # {uuid,clock}
GPU_THROTTLED = "promalloc_gpu_throttled"  # {uuid,reason}
GPU_XIDS_WATCHED = "promalloc_gpu_xids_watched"
