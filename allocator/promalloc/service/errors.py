"""The errors with which the service turns a call down."""

from promalloc.model.units import quoted


class ApiError(Exception):
    """A call that cannot be carried out. `code` is the API's name for the reason."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail


def no_such_lease(lease_id: str) -> ApiError:
    return ApiError("not_found", f"There is no lease {quoted(lease_id)}: see /leases.")


def no_such_node(name: str) -> ApiError:
    return ApiError("not_found", f"There is no node {quoted(name)}: see /nodes.")
