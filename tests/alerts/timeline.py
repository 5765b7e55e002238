"""Records an allocator's /metrics over time, and replays them in promtool to find the alerts that fire."""

import re
import subprocess
from collections import defaultdict

import yaml

from tests.support.cluster import INTERVAL
from tests.support.tools import REPOSITORY, tool

ALERTS = REPOSITORY / "rules/prometheus/alerts.yml"
_FIRING = 'ALERTS{alertstate="firing"}'
_TARGET = 'job="promalloc-allocator",instance="allocator:10836"'
_UNREAD = re.compile("promalloc_allocator_(request|omitted|nodes|gpus|leases|telemetry_age)")


class Timeline:
    def __init__(self, cluster):
        self.cluster = cluster
        self.allocator_up = True
        self.step = INTERVAL  # seconds between evaluations; the shipped 5 s makes tests 3 times slower
        self._scrapes = []
        self.run(30)

    def run(self, seconds):
        for _ in range(seconds // INTERVAL):
            self.cluster.scrape()
            self._scrapes.append({f"up{{{_TARGET}}}": str(int(self.allocator_up))} | self._series())

    def fired(self):
        """Returns the name and label values of each alert, once for each time that it began to fire."""
        began = f"{_FIRING} unless {_FIRING} offset {self.step}s"
        return self._evaluate(f"count_over_time(({began})[{len(self._scrapes) * INTERVAL}s:{self.step}s])")

    def firing(self):
        return self._evaluate(_FIRING)

    def _series(self):
        lines = self.cluster.http.get("/metrics").text.splitlines() if self.allocator_up else []
        found = (re.fullmatch(r"(promalloc\w+)(?:{(.*)})? (\S+)", line) for line in lines)
        return {
            f"{each[1]}{{{_TARGET},{each[2] or ''}}}": each[3].removeprefix("+")
            for each in found
            if each and not _UNREAD.match(each[1])
        }

    def _evaluate(self, query):
        """Evaluates a query with promtool, by expecting no samples and parsing the printed mismatch."""
        values = defaultdict(lambda: ["stale"] * len(self._scrapes))
        for step, scrape in enumerate(self._scrapes):
            for series, value in scrape.items():
                values[series][step] = value
        end = f"{(len(self._scrapes) - 1) * INTERVAL}s"
        case = {
            "interval": f"{INTERVAL}s",
            "input_series": [{"series": series, "values": " ".join(row)} for series, row in values.items()],
            "promql_expr_test": [{"expr": query, "eval_time": end, "exp_samples": []}],
        }
        file = self.cluster.database.with_name("timeline.yml")
        file.write_text(
            yaml.safe_dump(
                {"rule_files": [str(ALERTS)], "evaluation_interval": f"{self.step}s", "tests": [case]}
            )
        )
        done = subprocess.run([tool("promtool"), "test", "rules", file], capture_output=True, text=True)
        report = done.stdout + done.stderr
        assert done.returncode == 0 or "got: " in report, report
        alerts = []
        for labels, times in re.findall(r"{([^}]*)} (\S+?),?(?:\s|$)", report.partition("got: ")[2]):
            pairs = dict(re.findall(r'(\w+)="([^"]*)"', labels))
            own = [pairs[key] for key in ("node", "uuid", "lease") if key in pairs]
            alerts += [" ".join([pairs["alertname"].removeprefix("Promalloc"), *own])] * int(float(times))
        return sorted(alerts)
