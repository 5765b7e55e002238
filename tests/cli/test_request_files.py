import json

import pytest

from promalloc.model.request import Request

YAML = "gpus: 2\ngpu_model: [H100]\nselect:\n  pool: training\njob: café 🚀\nuser: 010\nteam: no\n"
JSON = {"gpus": 2, "gpu_model": "H100", "select": {"pool": "training"}, "job": "café 🚀", "user": "010"}
JSON |= {"team": "no", "cpus": None}
SAVED_AS = {
    "yaml": YAML.encode(),
    "windows": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "typed loosely": YAML.replace("gpus: 2", "\nGPUs :  2.0  \n\ncpus:\ndry_run: No").encode(),
    "escaped json": json.dumps(JSON, separators=(",", ":")).encode(),
    "json with tabs": json.dumps(JSON, indent="\t", ensure_ascii=False).encode(),
    "powershell": json.dumps(JSON, indent=2, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_the_way_a_request_is_saved_makes_no_difference(cluster, run, tmp_path, way):
    (tmp_path / "request").write_bytes(SAVED_AS[way])
    lease = json.loads(run("allocate", tmp_path / "request", "--json").stdout)
    assert cluster.service.store.lease(lease["lease"]).request == Request(
        gpus=2000,
        gpu_model=("H100",),
        select=(("pool", ("training",)),),
        job="café 🚀",
        user="010",
        team="no",
    )


def test_flags_override_the_file_and_leave_the_rest(cluster, run):
    reply = json.loads(run("allocate", "-", "--gpus", 1, "--json", input=YAML + "dry_run: true").stdout)
    assert (reply["lease"], reply["job"], len(reply["members"][0]["gpus"])) == (None, "café 🚀", 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "request:1: the file is empty"),
        ("---\n", "request:1: the file is empty"),
        ("- gpus: 1", "request:1: a request must be a mapping"),
        ("job: a\ngpus: two", "request:2: gpus: 'two' is not a number"),
        ("gpus: 1\ngpus: 2", "request:2: 'gpus' is already set on line 1"),
        ('{"gpus": 1,\n"job": "a"', "request:2: not valid YAML"),
        ("job: " + "[" * 100, "request:1: nested more than"),
        ("gpu: 1", "did you mean gpus?"),
        ("gpus: 1\ndry-run: true", "did you mean dry_run?"),
        ("gpus: 1\nwait: 1h", "request:2: wait: '1h' is not known"),
        ("self: 1", "self: is not known"),
        ("idempotency_key: [a]", "printable ASCII"),
    ],
)
def test_a_bad_request_is_explained_and_holds_nothing(cluster, run, tmp_path, content, message):
    (tmp_path / "request").write_text(content)
    assert message in run("allocate", tmp_path / "request", status=1).stderr
    assert cluster.get("/leases")["leases"] == []
