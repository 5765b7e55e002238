version: 1
signals:
  flaps: {query: 'changes(up{job="promalloc"}[1h])', missing: 0}
nodes:
  - match: {label.pool: desks}
    head_eligible: false
    reserve: {cpus: 2, memory: 8GiB}
rules:
  - name: no-overheating-gpus
    require: {gpu.temperature: {max: 90, missing: allow}}
  - name: room-on-disk
    require: {disk.free: {min: 50GiB}}
  - name: no-overloaded-nodes
    require: {cpu.load: {max: 200}}
  - name: gangs-on-infiniband
    when: {workers: {min: 2}, gpus: {min: 1}}
    require: {label.fabric: infiniband}
  - name: serving-needs-recent-gpus
    when: {team: serving, gpus: {min: 1}}
    require: {gpu.compute_capability: {min: 8}}
  - name: steady-nodes-first
    prefer: [{low: signal.flaps, weight: 2}]
  - name: students-on-desks-first
    when: {team: students}
    prefer: [{match: {label.pool: desks}}, {low: gpu.temperature}]
    max_runtime: 12h
  - name: everyone-gets-some-ram
    defaults: {cpus: 1, memory: 4GiB}
    max_runtime: 7d
  - name: no-huge-jobs
    when: {workers: {min: 129}}
    deny: Jobs of more than 128 nodes need a word with the operators.
  - name: keep-whole-nodes-free
    strategy: pack
