"""Tests how use is attributed to users and leases, on process tables that are hard to create for real."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc_exporter.host import memory_usage, owners
from promalloc_exporter.host.cpu_usage import RollingRate, cpu_seconds_by_owner
from promalloc_exporter.host.owners import ProcessOwner, find_owners
from promalloc_exporter.host.processes import ProcessInfo, find_lease_tag
from promalloc_exporter.host.programs import Program

NAMELESS_UID = 3_000_000


def process(pid, parent=0, *, tag="", uid=0, started=None, cpu=0, reaped=0, forked=False, anonymous=0):
    started = pid if started is None else started
    return ProcessInfo(
        pid, parent, uid, tag, started, cpu, reaped, forked, anonymous, 0, anonymous, b"", Program("", ("",))
    )


def table(*processes):
    return {process.pid: process for process in processes}


def test_the_nearest_tag_wins_and_a_user_without_a_name_is_a_number():
    found = find_owners(
        table(process(1), process(2, 1, tag="a"), process(3, 2, tag="b"), process(4, 3, uid=NAMELESS_UID))
    )
    assert list(found.values()) == [("root", ""), ("root", "a"), ("root", "b"), (str(NAMELESS_UID), "b")]


def test_a_reused_pid_is_not_mistaken_for_a_parent():
    looped = table(process(5, 6, started=1), process(6, 5, started=1))
    younger = table(process(7, 8, started=2), process(8, tag="a", started=9))
    leases = {pid: owner.lease for pid, owner in find_owners(looped | younger).items()}
    assert leases == {5: "", 6: "", 7: "", 8: "a"}


def test_a_flood_of_lease_ids_hides_neither_other_users_nor_older_leases():
    flood = [process(pid, tag=f"f{pid}") for pid in range(2, 5000)]
    found = find_owners(table(process(1, tag="old"), *flood, process(5000, tag="late", uid=NAMELESS_UID)))
    assert len({owner.lease for owner in found.values() if owner.user == "root"} - {""}) == 256
    assert (found[1].lease, found[4999].lease, found[5000].lease) == ("old", "", "late")


def test_the_number_of_series_is_bounded_however_many_users_there_are(monkeypatch):
    monkeypatch.setattr(owners, "user_name", str)
    crowd = table(*(process(pid, tag=f"f{pid}", uid=pid // 2) for pid in range(1, 5000)))
    assert len(set(find_owners(crowd).values())) <= owners.MAX_LEASES + owners.MAX_USERS + 1


def test_a_reaped_child_is_not_counted_twice():
    before = table(process(1, tag="a", cpu=1), process(2, 1, cpu=500), process(3, 2, cpu=100))
    now = table(process(1, tag="a", cpu=2, reaped=604))
    assert cpu_seconds_by_owner(before, 1000, now, find_owners(now)) == {ProcessOwner("root", "a"): 5}


def test_all_cpu_time_of_a_new_process_counts_unless_the_last_scan_missed_it():
    before = table(process(1, cpu=900))
    now = table(process(1, cpu=3, started=1005), process(2, cpu=700, started=10))
    assert cpu_seconds_by_owner(before, 1000, now, find_owners(now)) == {ProcessOwner("root", ""): 3}


def test_without_pss_forks_count_once_and_separate_programs_add_up():
    ranks = [process(pid, anonymous=10) for pid in (1, 2)]
    loaders = [process(pid, 1, forked=True, anonymous=11) for pid in (3, 4, 5)]
    estimator = memory_usage.LeaseMemoryEstimator(lambda pid: 0)
    assert estimator.estimate(ranks + loaders) == 20
    assert estimator.estimate(ranks[:1] + loaders) == 11


def test_pss_reads_stop_at_the_limit_for_a_scrape():
    size = memory_usage.MAX_PSS_BYTES_PER_SCRAPE // 4
    forks = [process(pid, forked=True, anonymous=size) for pid in range(1, 11)]
    estimator = memory_usage.LeaseMemoryEstimator(lambda pid: size)
    assert [estimator.estimate(forks[:5]), estimator.estimate(forks[5:])] == [4 * size, size]
    estimator.begin_scrape(60)
    assert estimator.estimate(forks[5:]) == 4 * size


def test_a_pss_sample_is_reused_minus_freed_memory_while_the_lease_is_steady():
    pss_reads = []
    estimator = memory_usage.LeaseMemoryEstimator(lambda pid: pss_reads.append(pid) or 800)

    def measure(now, *sizes):
        pss_reads.clear()
        estimator.begin_scrape(now)
        forks = [process(pid, forked=True, anonymous=size) for pid, size in enumerate(sizes)]
        return estimator.estimate(forks), len(pss_reads)

    assert measure(0, 1000, 1000) == (1600, 2)
    assert measure(15, 1020, 970) == (1570, 0)
    assert measure(30, 1000, 900) == (1600, 2)
    assert measure(45, 1000, 900, 900) == (2400, 3)
    assert measure(105, 1000, 900, 900) == (2400, 3)


@given(st.binary(), st.binary(), st.text(max_size=80))
def test_a_tag_is_short_and_plain_whatever_the_environment_holds(arguments, junk, value):
    tag = find_lease_tag(arguments, junk + b"\0PROMALLOC_LEASE=" + value.encode() + b"\0")
    assert tag in ("", value.partition("\0")[0])
    assert len(tag) <= 64 and tag.isascii() and tag.isprintable()


@given(st.from_regex(r"[a-z0-9]{1,64}", fullmatch=True))
def test_a_tag_must_be_a_whole_variable_or_argument(lease):
    text = lease.encode()
    assert find_lease_tag(b"", b"PROMALLOC_LEASE=%s\0" % text) == lease
    assert find_lease_tag(b"run\0--promalloc-lease=%s\0" % text, b"") == lease
    assert (
        find_lease_tag(b"sh\0-c\0run --promalloc-lease=%s\0" % text, b"OLD_PROMALLOC_LEASE=%s\0" % text) == ""
    )
    assert find_lease_tag(b"", b"PROMALLOC_LEASE=%s" % text) == ""  # cut short


def test_the_mean_forgets_a_burst_after_a_minute():
    mean = RollingRate()
    rates = [mean.add(15, {"a": seconds})["a"] for seconds in (60, 0, 0, 0, 0)]
    assert rates == pytest.approx([4, 2, 4 / 3, 1, 0])


@given(st.lists(st.floats(0.001, 200), min_size=1), st.floats(0, 64))
def test_the_mean_of_a_steady_rate_does_not_depend_on_the_scrape_interval(gaps, rate):
    mean = RollingRate()
    for gap in gaps:
        assert mean.add(gap, {"a": gap * rate})["a"] == pytest.approx(rate)


def test_a_user_whose_name_could_not_be_looked_up_is_looked_up_again(monkeypatch):
    monkeypatch.setattr("promalloc_exporter.host.owners.RETRY_NAME_SECONDS", 1e-9)
    processes = {1: process(1, uid=4_000_123)}
    assert find_owners(processes)[1].user == "4000123"
    monkeypatch.setattr("pwd.getpwuid", lambda uid: SimpleNamespace(pw_name="ann"))
    assert find_owners(processes)[1].user == "ann"
