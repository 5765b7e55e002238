"""Runs etcd, kube-apiserver and kube-scheduler, tuned for speed, with simulated nodes.

A job counts as placed when a watch shows its pod bound, which is after etcd has the binding on disk.
"""

import json
import secrets
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.client import HTTPException
from pathlib import Path

from benchmarks.rig import Caller, Program, scratch
from benchmarks.speed.peers import BIN
from benchmarks.speed.timing import CLIENTS, Job, Placements, System
from tests.support.ports import free_port

_PODS = "/api/v1/namespaces/default/pods"


@contextmanager
def kubernetes(nodes: int) -> Iterator[System]:
    with scratch() as directory, ExitStack() as stack:
        store, address, token = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", secrets.token_hex()
        etcd = stack.enter_context(_etcd(directory, store))
        etcd.wait_for(lambda: Caller(store).get("/health"))

        def connect() -> Caller:
            return Caller(address, ssl.create_default_context(cafile=directory / "apiserver.crt"), token)

        server = stack.enter_context(_api_server(directory, address, store, token))
        server.wait_for(
            lambda: connect().call("GET", "/readyz") and connect().get("/api/v1/namespaces/default")
        )
        caller, placements = connect(), Placements()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(partial(_add_node, caller), range(nodes)))
        scheduler = stack.enter_context(_scheduler(directory, address, token))
        since = caller.get(f"{_PODS}?limit=1")["metadata"]["resourceVersion"]
        threading.Thread(target=_watch, args=(caller, since, placements), daemon=True).start()
        version, pids = caller.get("/version")["gitVersion"], [etcd.pid, server.pid, scheduler.pid]
        yield System(version, partial(_submit, caller), placements, pids, has_gangs=False)


def _etcd(directory: Path, address: str) -> Program:
    peer = f"http://127.0.0.1:{free_port()}"
    return Program(
        directory,
        BIN / "etcd",
        "--data-dir=etcd",
        "--log-level=error",
        f"--initial-cluster=default={peer}",
        f"--listen-client-urls=http://{address}",
        f"--advertise-client-urls=http://{address}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
    )


def _api_server(directory: Path, address: str, store: str, token: str) -> Program:
    host, port = address.split(":")
    (directory / "tokens").write_text(f"{token},bench,bench,system:masters\n")
    return Program(
        directory,
        BIN / "kube-apiserver",
        f"--etcd-servers=http://{store}",
        f"--cert-dir={directory}",  # it makes apiserver.crt and apiserver.key there
        f"--bind-address={host}",
        f"--advertise-address={host}",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--token-auth-file=tokens",
        "--authorization-mode=AlwaysAllow",
        "--service-account-key-file=apiserver.key",
        "--service-account-signing-key-file=apiserver.key",
        f"--service-account-issuer=https://{address}",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",  # no controllers run
        "--enable-priority-and-fairness=false",
        "--max-requests-inflight=0",
        "--max-mutating-requests-inflight=0",
    )


def _scheduler(directory: Path, address: str, token: str) -> Program:
    cluster = {"server": f"https://{address}", "certificate-authority": str(directory / "apiserver.crt")}
    access = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "bench",
        "clusters": [{"name": "bench", "cluster": cluster}],
        "users": [{"name": "bench", "user": {"token": token}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
    }
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "percentageOfNodesToScore": 1,  # the fastest setting
        "clientConnection": {"kubeconfig": str(directory / "kubeconfig"), "qps": 10_000, "burst": 10_000},
    }
    (directory / "kubeconfig").write_text(json.dumps(access))
    (directory / "scheduler.json").write_text(json.dumps(settings))
    return Program(directory, BIN / "kube-scheduler", "--config=scheduler.json", "--secure-port=0")


def _add_node(caller: Caller, number: int) -> None:
    size = {"cpu": "96", "memory": "768Gi", "nvidia.com/gpu": "8", "pods": "110"}
    node = {
        "metadata": {"name": f"n{number}", "labels": {"kubernetes.io/hostname": f"n{number}"}},
        "status": {
            "capacity": size,
            "allocatable": size,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
    caller.call("POST", "/api/v1/nodes", node)


def _submit(caller: Caller, job: Job) -> None:
    size = {"cpu": str(job.cpus), "memory": f"{job.memory_gib}Gi", "nvidia.com/gpu": str(job.gpus)}
    container = {"name": "job", "image": "none", "resources": {"limits": size}}
    pod = {"metadata": {"name": job.name}, "spec": {"restartPolicy": "Never", "containers": [container]}}
    caller.call("POST", _PODS, pod)


def _watch(caller: Caller, since: str, placements: Placements) -> None:
    with suppress(OSError, ValueError, HTTPException):  # the server was stopped
        while True:  # the server drops a watch that falls behind in a burst
            for line in caller.stream(
                f"{_PODS}?watch=1&fieldSelector=spec.nodeName!%3D&resourceVersion={since}"
            ):
                seen_at, pod = time.perf_counter(), json.loads(line)["object"]["metadata"]
                since = pod["resourceVersion"]
                placements.note(pod["name"], [pod["uid"]], seen_at)
