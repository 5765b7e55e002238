from promalloc.model.lease import Member, granted, released
from promalloc.model.request import Request


def lease(name, node="a", ended_at=None, **request):
    made = granted(name, Request(**request), (Member("worker-0", "worker", 0, node, "127.0.0.1"),), 1 / 3)
    return made if ended_at is None else released(made, ended_at, stopped=True)


def add(store, *leases):
    with store.write() as transaction:
        for each in leases:
            transaction.add(each, None)
    return transaction
