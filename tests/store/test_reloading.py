"""An allocator that keeps running while the database's history changes under it."""

from tests.store.test_backup import run_from_manual
from tests.support.cluster import indices, node


def test_a_restore_is_noticed_even_after_the_revision_has_caught_up(postgres, cluster_on, tmp_path):
    url = postgres.new_database()
    first, second = cluster_on(url, node("a", 2)), cluster_on(url, node("a", 2))
    run_from_manual(".umask 077 && pg_dump", tmp_path, DB=url)
    first.grant(cpus=1)
    run_from_manual("pg_restore", tmp_path, DB=url)
    taken = second.grant(gpus=1)
    assert indices(first.grant(gpus=1)) != indices(taken)


def test_a_lease_that_ended_and_was_pruned_unseen_holds_nothing(cluster_on, location):
    away, other = cluster_on(location, node("a", 1)), cluster_on(location, node("a", 1))
    other.release(away.grant(gpus=1, ttl="1h"))
    other.wait(31 * 86400)
    other.run_loops("usage")
    other.run_loops("pruning")
    away.scrape(after=31 * 86400)
    away.scrape(after=600)
    assert indices(away.grant(gpus=1)) == [0]
