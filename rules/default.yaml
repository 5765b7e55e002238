## promalloc's rules. A running allocator follows edits to this file within a second or two, and keeps the
## last good rules if an edit is bad. Check one first with: promalloc rules check FILE
##
## Lines that start with one # are examples: remove the "# " to switch one on.
## docs/reference/rules.md has every key, and examples/ has whole files.
version: 1

## How readings are judged. These are the built-in values.
telemetry:
  selector: job="promalloc"  ## which Prometheus targets are nodes
  stale_after: auto          ## older readings get no work; auto is 3 scrape intervals, at least 45s
  steady_for: 1m             ## after a node was down, before it gets work again
  idle_below: 512MiB         ## a GPU that uses less, with no compute process, is idle
  warm_up: 2m                ## how long a job takes to show in the readings
  probe: auto                ## check that each node's address answers; auto is on for up to 50 nodes
  sources: [promalloc]       ## also dcgm and nvidia-smi, each beside node_exporter
  # helpers: [my-viewer]     ## with nvidia-smi: more programs that leave a GPU idle, as a compositor does

## Exporters that announce themselves wait for `promalloc accept`, unless they are in these subnets.
discovery:
  # accept: [10.20.0.0/16]

## Your own PromQL, with one value per node or per GPU. Rules read it as signal.NAME.
signals:
  # flaps: {query: 'changes(up{job="promalloc"}[24h])', missing: 0}

## Settings for the nodes that match. Entries apply in order, and a later one wins.
nodes:
  # - match: {name: "ws-*"}
  #   labels: {pool: desks}
  #   head_eligible: false
  #   idle_below: 1GiB                  ## a desktop always uses some of its GPU
  #   reserve: {cpus: 2, memory: 8GiB}  ## kept back for the person at the desk

## Every rule whose `when` fits the request applies; one with no `when` always does.
## A test is a value, a glob, a list (any of), or {min, max, not, missing}.
rules:
  ## A `gpu.` test removes GPUs, not nodes. A missing reading fails a test unless you allow it.
  - name: no-overheating-cards
    require:
      gpu.temperature: {max: 90, missing: allow}

  ## pack learns what is asked for, and strands the least of the fleet. balance spreads the load.
  - name: keep-whole-nodes-free
    strategy: pack

  ## Requirements add up. `same` keeps all of a job's members within one value of a label.
  # - name: gangs-on-infiniband
  #   when: {workers: {min: 2}}
  #   require: {label.fabric: infiniband}
  #   same: rack

  ## Preferences never refuse. Each is scaled from 0 to 1, then weighted and summed.
  # - name: steady-and-cool-first
  #   prefer:
  #     - {low: signal.flaps, weight: 2}
  #     - {low: gpu.temperature}

  ## What a request leaves out is not reserved, unless a rule fills it in.
  # - name: gpu-jobs-get-cpus-and-ram
  #   when: {total_gpus: {min: 1}}  ## over the whole job and rounded up, so a share counts too
  #   defaults: {cpus: 4, memory: 16GiB}
  #   max_runtime: 3d

  ## Ends a lease whose GPUs have been empty this long, even if it is being renewed.
  # - name: no-hoarding
  #   when: {total_gpus: {min: 1}}
  #   reclaim_idle: 4h

  # - name: no-huge-jobs
  #   when: {workers: {min: 17}}
  #   deny: Jobs of more than 16 workers need a word with the operators.
