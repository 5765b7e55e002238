"""schemathesis against a simulated cluster that has tokens, quotas and a queue.

For a longer run than the test's: python -m tests.web.auth.schema_run SECONDS [SEED]
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from werkzeug.exceptions import HTTPException

from promalloc import server
from promalloc.site.demo import mixed_fleet
from tests.support.cluster import Cluster
from tests.web.auth.guarded import Guarded

RULES = "version: 1\nquotas: [{user: '*', gpus: 40}]"
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Real names in most calls, or nearly all would end at 404. `wait` would only make the run sleep.
CONFIG = """
[dictionaries.leases]
values = {leases}
[dictionaries.nodes]
values = {nodes}
[dictionaries.kinds]
values = ["env", "torchrun", "ray", "mpi", "docker", "swarm"]
[dictionaries.members]
values = ["head", "worker-0", "worker-1"]
[parameters]
"path.lease_id" = {{ dictionary = "leases", probability = 0.7 }}
"path.name" = {{ dictionary = "nodes", probability = 0.7 }}
"path.kind" = {{ dictionary = "kinds", probability = 0.8 }}
"path.member" = {{ dictionary = "members", probability = 0.8 }}
[[operations]]
include-operation-id = "getLease"
parameters = {{ wait = 0 }}
"""


def _endpoint(app, environ):
    with suppress(HTTPException):
        return app.url_map.bind_to_environ(environ).match()[0]
    return None


def run_schemathesis(directory, seed, *options):
    """Returns the finished command, and a count of the replies by endpoint and status."""
    with closing(Cluster(directory, mixed_fleet(10), RULES)) as cluster:
        guarded, replies = Guarded(cluster, directory / "tokens"), Counter()
        asked = [{"cpus": 1, "workers": 2, "head": True}] * 4 + [{"gpus": 1, "wait": True}] * 4
        asked += [{"gpus": 8, "wait": True}] * 8
        leases = [cluster.ask(**each).json["lease"] for each in asked]
        cluster.http.post("/announce", json={"node": next(iter(cluster.nodes)), "port": 1})
        (directory / "schemathesis.toml").write_text(CONFIG.format(leases=leases, nodes=list(cluster.nodes)))

        def counted(environ, start_response):
            def start(status, headers):
                replies[_endpoint(guarded.app, environ), int(status[:3])] += 1
                return start_response(status, headers)

            return guarded.app(environ, start)

        listener = server.listen("127.0.0.1", 0)
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", "--no-color", f"--seed={seed}"),
            f"http://127.0.0.1:{listener.getsockname()[1]}/openapi.json",
            f"--header=Authorization: Bearer {guarded.secrets['admin']}",
            *(f"--checks={CHECKS}", "--suppress-health-check=all", "--generation-database=none", *options),
        ]
        with server.serving(counted, listener):
            environment = os.environ | {"no_proxy": "127.0.0.1"}
            done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    return done, replies


if __name__ == "__main__":
    seconds, seed = [*sys.argv[1:], "1"][:2]
    with tempfile.TemporaryDirectory() as scratch:
        done, replies = run_schemathesis(
            Path(scratch), seed, f"--max-time={seconds}", "--continue-on-failure"
        )
    statuses = Counter(status for _, status in replies.elements())
    print(done.stdout, done.stderr, f"{replies.total()} replies, by status: {dict(sorted(statuses.items()))}")
    sys.exit(done.returncode or bool(statuses[500]))
