# A GPU is granted only if it has been idle for ten minutes, so that someone working without a lease keeps
# it between two runs. Use by a lease counts too, so a GPU with a running job is never shared. Needs Prometheus.
version: 1

signals:
  # The most memory in use at any scrape. `and ... offset` leaves out a GPU with a shorter history, and a
  # missing value fails the rule.
  peak_memory:
    query: >-
      max_over_time(promalloc_gpu_memory_used_bytes[10m])
      and promalloc_gpu_memory_used_bytes offset 10m
  peak_load:
    query: max_over_time(promalloc_gpu_utilization_ratio[10m])

rules:
  - name: idle-for-ten-minutes
    when: {total_gpus: {min: 1}}
    require:
      signal.peak_memory: {max: 536870912} # 512MiB
      signal.peak_load: {max: 0.05, missing: allow} # a GPU in MIG mode reports no utilization
