"""`promalloc simulate`, and the files that it reads."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc.csv_files import CsvError
from promalloc.simulation.trace import read_trace
from tests.support.manual import code_blocks, command_lines, read_pages

PAGE = read_pages("how-to/simulate-a-policy")
CLEAN = "submit,duration,gpus,user,preemptible\n0,60.5,1,ann,true\n10,3600,0.5,bob,\n"


@pytest.fixture
def simulate(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def replay(jobs, *flags, rules="version: 1"):
        Path("jobs.csv").write_text(jobs)
        Path("rules.yaml").write_text(rules)
        shown = run("simulate", "jobs.csv", "--rules", "rules.yaml", "--out", "runs.csv", "--json", *flags)
        with Path("runs.csv").open() as runs:
            rows = sorted(
                (int(it["job"]), float(it["start"]), float(it["end"])) for it in csv.DictReader(runs)
            )
        return json.loads(shown.stdout), rows

    return replay


def test_the_manuals_page_works(simulate, run):
    jobs = code_blocks(PAGE, "csv")[0]
    assert simulate(jobs, "--nodes", 2)[1] == [(0, 0, 36000), (1, 36000, 36600), (2, 36000, 43200)]
    assert simulate(jobs, "--nodes", 3)[0]["longest_wait_seconds"] == 0
    for line in command_lines(PAGE):
        assert "3 jobs ran in" in run(*shlex.split(line)[1:]).stdout
    assert Path("waits.png").read_bytes().startswith(b"\x89PNG")


def test_a_preempted_job_resumes_where_it_stopped_and_pays_for_the_restart(simulate):
    jobs = "submit,duration,gpus,max_runtime\n0,20000,8,1d\n1000,100,1,1h\n"
    rules = "version: 1\nrules: [{when: {max_runtime: {min: 4h}}, preemptible: true}]"
    figures, runs = simulate(jobs, "--nodes", 1, "--restart-cost", "1m", rules=rules)
    (_, _, stopped), (_, resumed, ended), (_, short_start, short_end) = runs
    assert 1000 <= stopped == short_start <= 1030 and resumed == short_end
    assert (stopped + ended - resumed, figures["preemptions"]) == (20060, 1)


def test_jobs_that_cannot_run_or_are_cut_short_are_counted(simulate):
    figures, runs = simulate("submit,duration,gpus,max_runtime\n0,100,9,\n0,100,1,60\n", "--nodes", 1)
    assert (figures["refused"], figures["cut_short"], runs) == (1, 1, [(1, 0, 60)])


def test_a_job_that_never_gets_past_its_restart_is_given_up(simulate):
    rules = "version: 1\nnodes: [{available: 19:00-19:30}]\nrules: [{preemptible: true}]"
    figures, _ = simulate(
        "submit,duration,gpus\n0,100000,1\n", "--nodes", 1, "--restart-cost", "30m", rules=rules
    )
    assert figures["refused"] == 1


def test_the_list_of_jobs_is_never_overwritten(simulate, run):
    simulate(CLEAN, "--nodes", 1)
    assert (
        "list of jobs itself"
        in run("simulate", "jobs.csv", "--nodes", 1, "--out", "jobs.csv", status=2).stderr
    )
    assert Path("jobs.csv").read_text() == CLEAN


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("submit", "Submit").replace("true", "TRUE"),
        "Jobs of March\n\n# a comment\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace("3600", "1h").replace("bob", "Bob"),
        CLEAN.replace("preemptible", "preemptible,note").replace("true", 'true,"two\nlines"'),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert read_trace(saved.splitlines(keepends=True)) == read_trace(CLEAN.splitlines())


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "no header"),
        ("submit,duration\n0,1", "no column gpus"),
        ("submit,duration,gpus,wrokers\n0,1,1,2", "did you mean workers"),
        ("submit,duration,gpus\n", "no jobs"),
        ("submit,duration,gpus\n0,,1", "line 2: duration: it is empty"),
        ("submit,duration,gpus\n0,-5,1", "line 2: duration"),
        ("submit,duration,gpus\n0,1,1,7", "it has 4 values"),
        ("submit;duration;gpus\n0;3,600;1", "thousands or a decimal"),
    ],
)
def test_a_bad_file_is_explained(text, advice):
    with pytest.raises(CsvError, match=advice):
        read_trace(text.splitlines())


@given(st.text('0123456789,.;:"-e hnaif\t\n\0'))
def test_any_rows_are_read_or_explained(rows):
    try:
        jobs = read_trace(["submit,duration,gpus", *rows.splitlines()])
    except CsvError as error:
        assert str(error).startswith(("line ", "it has no jobs"))
    else:
        assert all(each.submit >= 0 and each.duration >= 0 for each in jobs)
