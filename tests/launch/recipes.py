"""Fetches a launcher's commands from the API, and imitates mpirun on them."""


def ask(cluster, lease, kind):
    return cluster.http.get(f"/leases/{lease['lease']}/launch/{kind}")


def recipe(cluster, lease, kind):
    reply = ask(cluster, lease, kind)
    assert reply.status_code == 200, reply.json
    return reply.json["members"]


def why_not(cluster, lease, kind):
    reply = ask(cluster, lease, kind)
    assert (reply.status_code, reply.json["code"]) == (422, "cannot_launch")
    return reply.json["detail"]


def ranks_of(stand_ins, mpirun):
    """Does what mpirun would: starts its program once for each rank."""
    program = mpirun.argv[mpirun.argv.index("sh") :]
    count = int(mpirun.argv[mpirun.argv.index("-np") + 1])
    return [stand_ins.call(program, OMPI_COMM_WORLD_RANK=str(rank)) for rank in range(count)]
