"""Which roles may call which endpoint. With tokens, one that is not listed here is closed to everyone."""

from promalloc.web.auth.tokens import Role

READERS = (Role.VIEWER, Role.USER, Role.ADMIN)
_USERS = (Role.USER, Role.ADMIN)

OPEN = frozenset(("health.healthy", "health.ready", "health.openapi", "page.index", "page.asset"))
# A user may call these on their own leases only.
OWNED = frozenset(("leases.renew", "leases.release", "leases.release_member"))
ROLES: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys(("leases.leases", "leases.lease", "launch.launch", "usage.usage"), READERS),
    **dict.fromkeys(("nodes.cluster", "nodes.nodes", "nodes.node", "nodes.events"), READERS),
    **dict.fromkeys(("discovery.listed", "discovery.targets"), READERS),
    **dict.fromkeys(("health.exposition", "page.board_json"), READERS),
    **dict.fromkeys(("leases.allocate", "leases.adopt", *OWNED), _USERS),
    **dict.fromkeys(("nodes.drain", "nodes.undrain", "nodes.forget"), (Role.ADMIN,)),
    **dict.fromkeys(("discovery.accept", "discovery.reject"), (Role.ADMIN,)),
    "discovery.announce": (Role.NODE, Role.ADMIN),
}
