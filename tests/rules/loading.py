import pytest

from promalloc.rules.document import RulesError
from promalloc.rules.loader import load_policy


def load(content):
    return load_policy(content.encode() if isinstance(content, str) else content)


def problems(content):
    with pytest.raises(RulesError) as caught:
        load(content)
    return caught.value.problems


EVERY_KEY = """\
version: 1
telemetry:
  selector: job="gpu", site!="b"
  stale_after: 90s
  steady_for: 2m
  idle_below: 1GiB
  warm_up: 1m30s
  sources: [promalloc]
signals:
  flaps: {query: 'changes(up[1d])', missing: 0}
nodes:
  - match: {name: "ws-*", arch: [x86_64, aarch64]}
    labels: {pool: desks}
    head_eligible: false
    idle_below: 2GB
    reserve: {cpus: 1.5, memory: 8GiB}
rules:
  - name: all
    when: {workers: {min: 2, max: 8}, ttl: {max: 1h}}
    require:
      gpu.model: {not: [H100, H200], missing: allow}
      memory.free: {min: 1GiB}
    prefer:
      - {low: signal.flaps, weight: 2}
      - high: cpu.free
      - match: {label.pool: desks}
    strategy: balance
    defaults:
      gpus: 0.25
      cpus: 4
      memory: 16GiB
      disk: 1TB
      gpu_model: A100
      min_gpu_memory: 40GB
      priority: -5
      ttl: 10m
      max_runtime: 1d
    max_runtime: 1w
  - defaults: {vram: 20GiB}
    deny: Ask first.
queue: {hold_for: 30m, max_length: 100, max_per_user: 10}
quotas:
  - {team: vision, gpus: 16, cpus: 128, memory: 1TiB}
  - {user: "*", gpus: 2.5}
"""
