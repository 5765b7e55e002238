"""Distances between the places that nodes' `latitude` and `longitude` labels name."""

import numpy as np

from promalloc.cluster.node_table import NodeTable
from promalloc.model.request import Coordinates
from promalloc.model.selectors import Numbers

_EARTH_RADIUS = 6371.0
UNKNOWN = 100_000.0  # further than any place on Earth


def sites(table: NodeTable) -> Numbers:
    """Latitude and longitude for each node, or NaN."""
    places = np.column_stack([table.label(key).numbers for key in ("latitude", "longitude")])
    places[~(np.abs(places) <= (90, 360)).all(axis=1)] = np.nan
    return places


def kilometres(places: Numbers, origin: Coordinates) -> Numbers:
    (latitude, longitude), (north, east) = np.radians(places).T, np.radians(origin)
    haversine = np.sin((latitude - north) / 2) ** 2
    haversine += np.cos(latitude) * np.cos(north) * np.sin((longitude - east) / 2) ** 2
    distances: Numbers = 2 * _EARTH_RADIUS * np.arcsin(np.sqrt(haversine.clip(0, 1)))
    return np.nan_to_num(distances, nan=UNKNOWN).round(3)
