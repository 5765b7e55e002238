from collections.abc import Callable
from functools import partial

from flask import Blueprint, Response

from promalloc.launch import docker, env, mpi, ray, swarm, torchrun
from promalloc.launch.granted_lease import GrantedLease, LaunchError, parse_lease
from promalloc.launch.plan import LaunchPlan, LaunchReply
from promalloc.model.units import quoted
from promalloc.service.errors import no_such_lease
from promalloc.service.service import Service
from promalloc.web.inputs import Query
from promalloc.web.lease_answers import current_view
from promalloc.web.node_views import node_view
from promalloc.web.parsing import read_query
from promalloc.web.problems import Problem, json_response


def launch_routes(service: Service) -> Blueprint:
    routes = Blueprint("launch", __name__)
    launchers: dict[str, Callable[[GrantedLease], LaunchPlan]] = {
        "env": env.plan,
        "torchrun": torchrun.plan,
        "ray": ray.plan,
        "mpi": mpi.plan,
        "docker": docker.plan,
        "swarm": partial(swarm.plan, node_named=lambda name: node_view(service.status.node(name), None)),
    }

    @routes.get("/leases/<lease_id>/launch/<kind>")
    def launch(lease_id: str, kind: str) -> Response:
        read_query(Query)
        if kind not in launchers:
            raise Problem("not_found", f"There is no launcher {quoted(kind)}: use {', '.join(launchers)}.")
        lease = service.leases.get(lease_id)
        if lease is None:
            raise no_such_lease(lease_id)
        if not lease.live:
            raise Problem("lease_ended", f"Lease {lease.id} is {lease.state}: ask for a new one.")
        if lease.queued:
            raise Problem("busy", f"Lease {lease.id} is still queued: wait until it is active.", 1)
        try:
            plan = launchers[kind](parse_lease(current_view(service, lease)))
        except LaunchError as error:
            raise Problem("cannot_launch", str(error)) from None
        return json_response(LaunchReply(lease=lease.id, kind=kind, **plan))

    return routes
