## promalloc's rules. A running allocator reloads this file within a second or two of an edit. If the edit
## is invalid, it keeps the last valid rules. To check a file first, run: promalloc rules check FILE
##
## Lines that start with one # are examples: remove the "# " to switch one on.
## docs/reference/rules.md describes every key, and examples/ has complete rules files.
version: 1

## How the nodes' metrics are read and interpreted. The values shown are the defaults.
telemetry:
  selector: job="promalloc"  ## which Prometheus targets are nodes
  stale_after: auto          ## a node with older metrics gets no work; auto is 3 scrapes, at least 45s
  steady_for: 1m             ## how long a node that was down must stay up before it gets work
  idle_below: 512MiB         ## a GPU is idle if it uses less memory than this and has no compute process
  warm_up: 2m                ## how long a job takes to show in the metrics
  probe: auto                ## check that each node's address answers; auto is on for up to 50 nodes
  sources: [promalloc]       ## which exporters to read; dcgm and nvidia-smi also need node_exporter
  # helpers: [my-viewer]     ## with nvidia-smi: more programs that do not make a GPU busy

## Exporters that announce themselves wait for `promalloc accept`, unless they are in these subnets.
discovery:
  # accept: [10.20.0.0/16]

## Your own PromQL queries, each with one value per node or per GPU. Rules refer to one as signal.NAME.
signals:
  # flaps: {query: 'changes(up{job="promalloc"}[24h])', missing: 0}

## Settings for the nodes that each entry matches. A later entry overrides an earlier one.
nodes:
  # - match: {name: "ws-*"}
  #   labels: {pool: desks}
  #   head_eligible: false
  #   idle_below: 1GiB                  ## a desktop always uses some of its GPU
  #   reserve: {cpus: 2, memory: 8GiB}  ## kept back for the person at the desk

## A rule applies to every request that matches its `when`, or to all requests if it has no `when`.
## A condition is a value, a glob, a list of alternatives, or a mapping with min, max, not and missing.
rules:
  ## A condition on a `gpu.` attribute excludes single GPUs, not their nodes. A missing reading fails the
  ## condition unless you add `missing: allow`.
  - name: no-overheating-gpus
    require:
      gpu.temperature: {max: 90, missing: allow}

  ## `pack` learns which sizes of job are usual, and places jobs so as to leave the most room for them.
  ## `balance` spreads the load across the nodes.
  - name: keep-whole-nodes-free
    strategy: pack

  ## A node must meet every rule that applies. `same` puts a job on nodes that share one value of a label.
  # - name: gangs-on-infiniband
  #   when: {workers: {min: 2}}
  #   require: {label.fabric: infiniband}
  #   same: rack

  ## Preferences rank nodes, and never exclude one. Each is scaled from 0 to 1, then weighted and summed.
  # - name: steady-and-cool-first
  #   prefer:
  #     - {low: signal.flaps, weight: 2}
  #     - {low: gpu.temperature}

  ## CPUs and RAM are reserved only if the request asks for them, or if a rule gives `defaults`.
  # - name: gpu-jobs-get-cpus-and-ram
  #   when: {total_gpus: {min: 1}}  ## the whole job's GPUs, rounded up, so part of a GPU counts as 1
  #   defaults: {cpus: 4, memory: 16GiB}
  #   max_runtime: 3d

  ## Ends a lease whose GPUs have been idle this long, even if it is being renewed.
  # - name: no-hoarding
  #   when: {total_gpus: {min: 1}}
  #   reclaim_idle: 4h

  ## Warns, and then ends a lease whose GPUs hold memory but have no load. A trial only reports.
  # - name: no-parking
  #   reclaim_unused: {below: 5%, warn_after: 1h, after: 2h, trial: true}

  # - name: no-huge-jobs
  #   when: {workers: {min: 17}}
  #   deny: Jobs of more than 16 workers need a word with the operators.
