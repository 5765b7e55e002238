from promalloc.model.periods import DAY
from tests.support.cluster import node


def test_totals_add_up_across_restarts_and_outlast_pruning(cluster_on, location):
    cluster = cluster_on(location, node("a", 4))
    lease = cluster.grant(gpus=2, user="ada", team="red", ttl="1d")
    for _ in range(3):
        cluster.now += 3600
        cluster.run_loops("usage")
        cluster.restart()
    cluster.release(lease)
    cluster.now += 400 * DAY
    for _ in range(2):  # the first pruning comes before the last seconds are counted
        cluster.run_loops("pruning")
        cluster.run_loops("usage")
    assert cluster.get("/leases?state=all")["leases"] == []
    for query in ("", "period=day&user=ada&team=red&since=2027-01-15&until=2027-01-15"):
        [row] = cluster.get(f"/usage?{query}")["usage"]
        assert (row["user"], row["team"], row["granted_gpu_hours"]) == ("ada", "red", 6)
