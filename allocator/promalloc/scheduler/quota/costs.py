"""Says whose quotas a job counts against, and for how much. Names are compared without regard to case."""

from collections.abc import Iterable, Mapping, Sequence

from promalloc.model.booking import Reservation
from promalloc.model.lease import Member
from promalloc.model.request import Request
from promalloc.model.resources import Resources
from promalloc.model.selectors import names_model
from promalloc.model.units import MILLI, quoted

QuotaOwner = tuple[str, str]  # "user", "team" or "team member", and the name
ByModel = Mapping[str, int]  # thousandths of GPUs, by the model's full name

# Even a tiny share keeps others from having that GPU whole, so a quota counts it as at least this.
MIN_COUNTED_SHARE = MILLI // 10
TEAM_MEMBER = "team member"
NAME_SEPARATOR = "\n"  # between the team and the user in a team member's name; no name can contain it


def quota_cost(members: Iterable[Member]) -> Resources:
    """Returns what these members count for against a quota."""
    gpus = cpus = memory = 0
    for member in members:
        for gpu in member.gpus:
            gpus += max(gpu.share, MIN_COUNTED_SHARE)
        cpus += member.cpus
        memory += member.memory
    return Resources(gpus, cpus, memory)


def cost_by_model(members: Iterable[Member], least_share: int = MIN_COUNTED_SHARE) -> ByModel:
    """Splits the GPUs of `quota_cost` by model."""
    found: dict[str, int] = {}
    for member in members:
        for gpu in member.gpus:
            found[gpu.model] = found.get(gpu.model, 0) + max(gpu.share, least_share)
    return found


def of_models(amounts: ByModel, gpu_model: str) -> int:
    """Adds up the amounts of the models that a quota names."""
    return sum(amount for model, amount in amounts.items() if names_model(gpu_model, model))


def reserved_by_model(members: Sequence[Member]) -> ByModel:
    """Returns a reservation's GPUs by model. Even a share keeps its whole GPU for the reservation's jobs."""
    models = list({gpu.uuid: gpu.model for member in members for gpu in member.gpus}.values())
    return {model: MILLI * models.count(model) for model in set(models)}


def reservation_cost(members: Sequence[Member], gpu_model: str | None = None) -> Resources:
    """Returns what a reservation counts for, against a quota on `gpu_model` or else on all GPUs."""
    gpus, cost = reserved_by_model(members), quota_cost(members)
    return Resources(of_models(gpus, gpu_model) if gpu_model else sum(gpus.values()), cost.cpus, cost.memory)


def reserved_gpu_time(
    reservations: Iterable[Reservation], start: float, end: float, gpu_model: str | None = None
) -> float:
    """Returns the GPU time that reservations keep from `start` to `end`, in thousandths of GPU-seconds."""
    return sum(
        reservation_cost(each.members, gpu_model).gpus * (min(end, each.end) - max(start, each.start))
        for each in reservations
        if each.overlaps(start, end)
    )


def counted_cost(request: Request, cost: Resources) -> Resources:
    """Leaves out the GPUs of a job in a reservation, since the reservation itself counts them."""
    return Resources(0, cost.cpus, cost.memory) if request.reservation else cost


def lease_cost(request: Request, members: Sequence[Member], gpu_model: str | None) -> Resources:
    """Returns what a running job counts for, against a quota on `gpu_model` or else on all GPUs."""
    cost = Resources(of_models(cost_by_model(members), gpu_model)) if gpu_model else quota_cost(members)
    return counted_cost(request, cost)


def user_of(request: Request) -> QuotaOwner:
    return "user", request.user.casefold()


def team_of(request: Request) -> QuotaOwner:
    """Returns the team whose quota a request counts against. Requests with no team form one unnamed team."""
    return "team", (request.team or "").casefold()


def owners_of(request: Request) -> tuple[QuotaOwner, QuotaOwner, QuotaOwner]:
    user, team = user_of(request), team_of(request)
    return user, (TEAM_MEMBER, team[1] + NAME_SEPARATOR + user[1]), team


def describe_owner(owner: QuotaOwner, request: Request) -> str:
    """Names one of a request's owners, as the request spells it."""
    user = f"user {quoted(request.user)}"
    team = f"team {quoted(request.team)}" if request.team else "the team of all who have no team"
    return {"user": user, "team": team}.get(owner[0], f"{user} in {team}")
