# A lab with a few servers, and workstations that people also use as desktops.
version: 1

nodes:
  - labels: {pool: servers}
  - match: {name: "ws-*"}
    labels: {pool: desks}
    head_eligible: false
    idle_below: 1GiB
    reserve: {cpus: 2, memory: 8GiB}

rules:
  - name: everyone-gets-some-ram
    defaults: {cpus: 1, memory: 4GiB}
    max_runtime: 7d

  - name: servers-first
    prefer:
      - match: {label.pool: servers}
        weight: 2

  - name: gangs-on-servers
    when: {workers: {min: 2}}
    require: {label.pool: servers}

  - name: students-keep-off-h100s
    when: {team: students}
    require:
      gpu.model: {not: H100}
    max_runtime: 12h

  - name: students-run-small
    when: {team: students, total_gpus: {min: 3}}
    deny: Students get at most two GPUs in a job.
