from promalloc.model.policy import QueueSettings, Quota
from tests.rules.loading import load


def test_the_queue_keeps_the_defaults_that_the_file_leaves_out():
    assert load("version: 1\nqueue:").queue == QueueSettings()
    assert load("version: 1\nqueue: {hold_for: 0s, max_per_user: 5}").queue == QueueSettings(
        0, max_per_user=5
    )


def test_quotas_may_be_fractional_or_zero_and_split_over_entries():
    quotas = "[{Team: Vision, gpus: 2.5}, {team: vision, memory: 1KiB}, {user: vision, gpus: 0, cpus: 0.5}]"
    assert load(f"version: 1\nquotas: {quotas}").quotas == (
        Quota("Vision", None, {"gpus": 2500}),
        Quota("vision", None, {"memory": 1024}),
        Quota(None, "vision", {"gpus": 0, "cpus": 500}),
    )
