"""The one table of a request's fields.

The flags, the keys of a request file, Slurm's options and the suggested command line all follow from it.
To offer a new field of POST /allocate on the command line, add a row.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from promalloc.cli.request import values


class FieldType(Enum):
    """How a field's value is written on the command line."""

    TEXT = auto()
    NUMBER = auto()
    INTEGER = auto()
    GPUS = auto()  # COUNT or MODEL:COUNT
    BOOLEAN = auto()
    LABELS = auto()  # KEY=VALUE
    OBJECT = auto()  # nested fields, as comma-separated KEY=VALUE pairs


class Alias(NamedTuple):
    """Another name for a field, usually Slurm's. It works as a flag and as a key in a request file."""

    name: str
    parse: Callable[[str], Any] = str
    short_flag: str = ""
    metavar: str = ""  # an alias without one is left out of --help
    per: str = ""  # the value is multiplied by this field, which must come earlier in the table
    help: str = ""  # the default says that this is Slurm's name for the field
    repeatable: bool = False


class RequestField(NamedTuple):
    """A field of POST /allocate, and how the command line offers it."""

    name: str
    type: FieldType
    metavar: str = ""
    help: str = ""  # a field without it has no flag of its own
    flags: tuple[str, ...] = ()  # the default is --name
    aliases: tuple[Alias, ...] = ()
    repeatable: bool = False
    may_be_object: bool = False  # whatever its type, a file may give it as a mapping of nested fields
    for_adopt: bool = False  # `adopt` takes it too
    implied: bool = False  # a token or the command may set it, so a suggestion shows it only if the user did


def flag_for(name: str) -> str:
    """Returns the flag for a field, an alias or another option, such as --gpu-model for gpu_model."""
    flags = FIELDS[name].flags if name in FIELDS else ()
    return flags[0].partition("/")[0] if flags else f"--{name.replace('_', '-')}"


def text_parser(name: str) -> Callable[[str], Any]:
    """Returns the function that parses a field's value from a file, or from inside a flag's KEY=VALUE."""
    return TEXT_PARSERS.get(FIELDS[name].type, str) if name in FIELDS else str


TEXT, NUMBER, INTEGER, GPUS, BOOLEAN, LABELS, OBJECT = FieldType
TEXT_PARSERS: dict[FieldType, Callable[[str], Any]] = {
    NUMBER: values.number,
    INTEGER: values.number,  # the allocator says if it must be whole
    GPUS: values.gpus,
    BOOLEAN: values.boolean,
}

# fmt: off
_ROWS = (
    RequestField("gpus", GPUS, "[MODEL:]N",
                 "GPUs for each worker, such as 2 or a100:2. A number below 1 is a share of one GPU.",
                 flags=("--gpus", "-G"),
                 aliases=(Alias("gres", values.gres, metavar="gpu[:MODEL]:N"),
                          Alias("gpus_per_node", values.model_and_count, metavar="[MODEL:]N"),
                          Alias("gpus_per_task", values.model_and_count))),
    RequestField("vram", TEXT, "SIZE", "Instead of --gpus: memory on a shared GPU, such as 20GiB."),
    RequestField("cpus", NUMBER, "N", "CPU cores for each worker.",
                 aliases=(Alias("cpus_per_task", values.number, "-c", "N"),
                          Alias("cpus_per_gpu", values.number, per="gpus"))),
    RequestField("memory", TEXT, "SIZE", "RAM for each worker, such as 64GiB.",
                 aliases=(Alias("mem", values.slurm_size, metavar="SIZE"),
                          Alias("mem_per_cpu", values.slurm_size, per="cpus"),
                          Alias("mem_per_gpu", values.slurm_size, per="gpus"))),
    RequestField("disk", TEXT, "SIZE", "Free disk space that each node must have. It is not reserved.",
                 aliases=(Alias("tmp", values.slurm_size),)),
    RequestField("gpu_model", TEXT, "MODEL", "A GPU model to accept, such as H100.", repeatable=True),
    RequestField("min_gpu_memory", TEXT, "SIZE", "Accept only GPUs with at least this much memory."),
    RequestField("workers", INTEGER, "N",
                 "The number of workers. Each gets its own node, unless you give --colocate. [default: 1]",
                 aliases=(Alias("nodes", values.count, "-N", "N"),)),
    RequestField("select", LABELS, "KEY=VALUE", "Use only nodes with this label, such as pool=training.",
                 repeatable=True,
                 aliases=(Alias("node", values.node_names, metavar="NAMES", repeatable=True,
                                help="Use only these nodes, such as gpu-1 or gpu-[1-4]."),
                          Alias("nodelist", values.node_names, "-w", "NAMES",
                                help="Slurm's name for --node."))),
    RequestField("total", OBJECT, "FIELDS",
                 "Resources for the whole job, on as few nodes as possible, such as gpus=16,memory=1TiB."),
    RequestField("uneven", BOOLEAN, help="With --total: let the workers get different numbers of GPUs."),
    RequestField("groups", OBJECT, "FIELDS", "Identical workers, such as name=train,workers=2,gpus=8.",
                 flags=("--group",), repeatable=True),
    RequestField("head", BOOLEAN, may_be_object=True,
                 help="Add a head: an extra member that coordinates the workers, with 1 core and 2GiB."),
    RequestField("colocate", BOOLEAN, help="Let workers share a node."),
    RequestField("mix_models", BOOLEAN, help="Let the job's GPUs be of different models."),
    RequestField("same", TEXT, "LABEL", "Use nodes with the same value of this label, such as rack.",
                 repeatable=True),
    RequestField("spread", TEXT, "LABEL", "Give each worker a node with a different value of this label."),
    RequestField("near", TEXT, "PLACE", "Prefer nodes close to PLACE: LATITUDE,LONGITUDE, or the word head.",
                 may_be_object=True),
    RequestField("resident", TEXT, "MODEL", "Prefer nodes that already have this ML model loaded."),
    RequestField("ports", INTEGER, "N", "Network ports to reserve for each member.", implied=True),
    RequestField("wait", BOOLEAN, help="Wait in the queue if the job does not fit now.",
                 flags=("--wait/--no-wait",)),
    RequestField("job", TEXT, "NAME", "A name for the job.",
                 for_adopt=True, aliases=(Alias("job_name", str, "-J", "NAME"),)),
    RequestField("user", TEXT, "NAME",
                 "The lease's owner. A user's token overrides it. [default: your login name]",
                 for_adopt=True, implied=True),
    RequestField("team", TEXT, "NAME",
                 "The team that rules and quotas apply to. With a user's token, it must be the token's team.",
                 for_adopt=True, implied=True),
    RequestField("priority", INTEGER, "N", "A higher number goes first in the queue.", for_adopt=True),
    RequestField("ttl", TEXT, "TIME",
                 "The lease expires unless it is renewed within this time. [default: 1h; for a job, 2m]",
                 for_adopt=True, implied=True),
    RequestField("max_runtime", TEXT, "TIME",
                 "A time limit, such as 12h. After it the lease cannot be renewed, and the job is ended.",
                 for_adopt=True,
                 aliases=(Alias("time", values.time_limit, "-t", "TIME",
                                help="Slurm's name for --max-runtime, such as 2:00:00 or 1-12:00:00."),)),
    RequestField("preemptible", BOOLEAN,
                 help="The job may be told to leave. In return it may use what others have a claim to."),
    RequestField("grace", TEXT, "TIME", "The time that the job needs to stop. [default if preemptible: 30s]",
                 implied=True),
    RequestField("reservation", TEXT, "ID", "Run in this reservation of yours."),
    RequestField("resumes", TEXT, "LEASE", "Keep the age in the queue of this lease, which was preempted."),
    RequestField("dry_run", BOOLEAN),  # only `allocate` has a flag for it
    RequestField("name", TEXT),  # inside each of `groups`
    RequestField("own_node", BOOLEAN),  # inside `head`
    RequestField("latitude", NUMBER),  # inside `near`
    RequestField("longitude", NUMBER),
)
# fmt: on
FIELDS = {field.name: field for field in _ROWS}

# These options of Slurm's set no field. They are accepted where they mean one task on each node.
TASK_COUNTS = (Alias("ntasks", values.count, "-n"), Alias("ntasks_per_node", values.count))
# These have no equivalent, and are refused with advice on what to write instead.
UNSUPPORTED = {
    Alias("partition", short_flag="-p"): "choose nodes by a label, as in --select pool=training",
    Alias("constraint", short_flag="-C"): (
        "choose nodes by a label, as in --select pool=training, or GPUs by --gpu-model"
    ),
    Alias("exclude"): "name the nodes that may be used with --node, or choose them by a label with --select",
    Alias("account", short_flag="-A"): "your token decides the team; where there are no tokens, give --team",
    Alias("qos"): "give --priority",
    Alias("array"): "only `promalloc submit` takes it",
    Alias("output"): "use `promalloc logs`, or redirect the output of run, as in > job.log",
    Alias("error"): "redirect the errors with your shell, as in 2> job.log",
}
SLURM_ONLY = (*TASK_COUNTS, *UNSUPPORTED)
ALIASES = {alias.name for aliases in (*(row.aliases for row in _ROWS), SLURM_ONLY) for alias in aliases}
