"""Why a request does not fit, and what would, in a size that does not grow with the fleet."""
