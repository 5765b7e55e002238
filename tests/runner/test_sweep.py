"""Property tests of the parsers for sweeps, and of copying a log."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc.launch.run.spec import JobSpec
from promalloc.runner import logs
from promalloc.runner.sweep import for_task, parse_array, parse_param


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 50), st.integers(1, 9)), min_size=1))
def test_an_array_has_each_number_of_its_ranges_once(ranges):
    found = parse_array(", ".join(f"{first}-{first + length}:{step}" for first, length, step in ranges))
    wanted = {number for first, length, step in ranges for number in range(first, first + length + 1, step)}
    assert sorted(found) == sorted(wanted)


@given(st.text("0123456789-:,% x\n", max_size=12))
def test_any_other_array_is_refused_with_advice(text):
    try:
        assert parse_array(text)
    except ValueError as error:
        assert "write numbers" in str(error) or "at most" in str(error)


@given(st.lists(st.text(min_size=1).filter(lambda value: not value.endswith("\\")), min_size=1))
def test_any_values_reach_the_command_as_text(values):
    name, parsed = parse_param("p=" + ",".join(value.replace(",", "\\,") for value in values))
    assert (name, parsed) == ("p", values)
    job = for_task(JobSpec(["<{p}>", "{q}", "{task}"]), 3, {"p": values[0]}, is_sweep=True, restarts=0)
    assert job.command == [f"<{values[0]}>", "{q}", "3"]


@given(st.lists(st.binary(min_size=1, max_size=9), min_size=1, max_size=9), st.sets(st.integers(0, 30)))
def test_a_log_is_copied_whole_however_often_the_runner_restarts(tmp_path_factory, segments, restarts):
    folder, on_node = tmp_path_factory.mktemp("log"), {}
    for data in segments:
        on_node[sum(map(len, on_node.values()))] = data
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "CHUNK_SIZE", 4)
        copy = logs.LogCopy(folder, 0, logs.ONLY_PART)
        for step in range(100):
            copy = logs.LogCopy(folder, 0, logs.ONLY_PART) if step in restarts else copy
            if not copy.add(on_node[copy.segment][copy.size : copy.size + 4], list(on_node)):
                break
        formatter, text = logs.LogFormatter(), b""
        while chunks := logs.read_chunks(folder, formatter.offsets):
            text += b"".join(piece for chunk in chunks for piece in formatter.format(chunk))
    assert text == b"".join(segments)
