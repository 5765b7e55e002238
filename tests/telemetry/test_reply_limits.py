"""No reply from Prometheus can take unlimited time or memory."""

import json
import tracemalloc

import pytest
import trustme

from promalloc.telemetry import prometheus_api
from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient
from promalloc.telemetry.source import TelemetryError
from tests.telemetry.raw_server import OK, SLOW_OR_LARGE, raw_server, sends


@pytest.mark.parametrize(("respond", "cause"), SLOW_OR_LARGE.values(), ids=SLOW_OR_LARGE)
def test_a_slow_or_large_reply_fails_the_read_and_is_named(make_reader, monkeypatch, respond, cause):
    if "in time" in cause or "503" in cause:
        monkeypatch.setattr(prometheus_api, "TIMEOUT", 0.2)
    with raw_server(respond) as address:
        reader = make_reader(f"http://{address}")
        tracemalloc.start()
        try:
            reader.refresh()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert cause in reader.readiness()["detail"]
    assert reader.metric("telemetry_up") == 0
    assert peak < 80 * 2**20


def test_the_time_limit_holds_over_tls(tmp_path):
    authority, ca_file = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca_file)
    with (
        raw_server(SLOW_OR_LARGE["header trickles"][0], authority.issue_cert("127.0.0.1")) as address,
        pytest.raises(TelemetryError, match="does not answer in time"),
    ):
        PrometheusClient(PrometheusAccess(f"https://{address}", ca_file=ca_file)).query("up", timeout=0.2)


def test_a_signal_for_each_gpu_of_ten_thousand_nodes_is_read():
    series = json.dumps({"metric": {f"label{n}": "x" * 30 for n in range(12)}, "value": [1.8e9, "1"]})
    result = ",".join([series] * 80_000)
    body = f'{{"status":"success","data":{{"resultType":"vector","result":[{result}]}}}}'
    with raw_server(sends(OK + b"\r\n" + body.encode())) as address:
        assert (
            sum(1 for _ in PrometheusClient(PrometheusAccess(f"http://{address}")).query("signal")) == 80_000
        )
