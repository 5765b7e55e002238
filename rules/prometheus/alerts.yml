# Alerts for a promalloc cluster, written so that one cause fires only one alert. docs/alerts.md is the
# runbook. They need Prometheus 2.42 or later.
#
# They read the allocator's /metrics, so they work with any exporter and ignore drained nodes and GPUs.
# `keep_firing_for` keeps an alert firing while the allocator restarts, or while a node is briefly back.
groups:
  # All rules are in one group, because later rules use the results of earlier ones.
  - name: promalloc
    interval: 5s # the default of 1m is too slow to report a dead node within a minute
    rules:
      - alert: PromallocAllocatorDown
        expr: |
          up{job="promalloc-allocator"} == 0
          or (absent(promalloc_allocator_store_up) unless on () up{job="promalloc-allocator"} == 0)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The allocator does not answer, or is not scraped
          runbook: docs/alerts.md#promallocallocatordown

      - alert: PromallocStoreUnwritable
        expr: min(promalloc_allocator_store_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The lease database cannot be written
          runbook: docs/alerts.md#promallocstoreunwritable

      - alert: PromallocRulesRejected
        expr: min(promalloc_allocator_rules_valid) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The rules file is invalid, so the last valid rules are still in use
          runbook: docs/alerts.md#promallocrulesrejected

      - alert: PromallocTelemetryDown
        expr: promalloc_allocator_telemetry_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The allocator cannot read Prometheus, or finds no node in it
          runbook: docs/alerts.md#promalloctelemetrydown

      # Every signal fails while Prometheus is unreachable, which PromallocTelemetryDown already reports.
      - alert: PromallocSignalFailing
        expr: max(promalloc_allocator_failing_signals and promalloc_allocator_telemetry_up == 1) > 0
        for: 1m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations:
          summary: A signal's query is failing, so rules that require the signal exclude every node
          runbook: docs/alerts.md#promallocsignalfailing

      - alert: PromallocClockUnsteady
        expr: min(promalloc_allocator_clock_steady) == 0
        labels: {severity: warning}
        annotations:
          summary: The clock of the allocator's machine has jumped, or disagrees with the lease database
          runbook: docs/alerts.md#promallocclockunsteady

      - alert: PromallocUnknownLeases
        expr: max(promalloc_allocator_unknown_leases) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Running jobs have lease ids that are not in the allocator's database
          runbook: docs/alerts.md#promallocunknownleases

      # Ignore an allocator that has no telemetry, because it reports every node as stale.
      - record: promalloc:silent_nodes
        expr: min(promalloc_allocator_silent_nodes and promalloc_allocator_telemetry_up == 1)

      # Fires if all nodes are silent (at least two), or more than half (at least five). In a fleet-wide
      # outage, half are silent before the first node's own alert is due, and this alert suppresses those.
      - alert: PromallocFleetDown
        expr: |
          (promalloc:silent_nodes >= 2) >= max(promalloc_allocator_expected_nodes)
          or (promalloc:silent_nodes >= 5) > max(promalloc_allocator_expected_nodes) / 2
        for: 30s
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have stopped reporting"
          runbook: docs/alerts.md#promallocfleetdown

      - record: promalloc:node_trouble
        expr: |
          max by (node, problem) (
            promalloc_allocator_node_trouble and on (job, instance) promalloc_allocator_telemetry_up == 1
          )
          unless on () ALERTS{alertname="PromallocFleetDown"}

      # The 20s wait ignores a single failed scrape, at scrape intervals of up to 15s.
      - alert: PromallocNodeDown
        expr: max by (node) (promalloc:node_trouble{problem=~"down|lost"})
        for: 20s
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} is down"
          runbook: docs/alerts.md#promallocnodedown

      # After Prometheus restarts, a removed target looks stale for up to 5m before it counts as lost.
      - alert: PromallocNodeStale
        expr: max by (node) (promalloc:node_trouble{problem="stale"})
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has stale or incomplete metrics"
          runbook: docs/alerts.md#promallocnodestale

      - alert: PromallocNodeUnreachable
        expr: max by (node) (promalloc:node_trouble{problem="unreachable"})
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is scraped, but its address does not answer"
          runbook: docs/alerts.md#promallocnodeunreachable

      - alert: PromallocNodeNeverSeen
        expr: max by (node) (promalloc:node_trouble{problem="provisioning"})
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has never had a complete scrape"
          runbook: docs/alerts.md#promallocnodeneverseen

      # 1 while a node is down, and 0 for 15 minutes after, so that the next rule can count outages. The
      # allocator's own state `flapping` is not used, because a single outage is enough to cause it.
      - record: promalloc:node_down
        expr: |
          max by (node) (promalloc:node_trouble{problem=~"down|lost"})
          or 0 * max by (node) (last_over_time(promalloc:node_trouble{problem=~"down|lost"}[15m]))

      # Five changes are three outages, which were each too short for PromallocNodeDown.
      - alert: PromallocNodeFlapping
        expr: |
          changes(promalloc:node_down[15m]) >= 5
          unless on (node) last_over_time(ALERTS{alertname="PromallocNodeDown", alertstate="firing"}[15m])
          unless on () last_over_time(ALERTS{alertname="PromallocFleetDown"}[15m])
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps going down and coming back"
          runbook: docs/alerts.md#promallocnodeflapping

      - alert: PromallocNameConflict
        expr: max by (node) (promalloc:node_trouble{problem="name_conflict"})
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: Two machines report the node name {{ $labels.node }}
          runbook: docs/alerts.md#promallocnameconflict

      # One alert for all nodes, because each conflict involves two.
      - alert: PromallocGpuConflict
        expr: count(promalloc:node_trouble{problem="gpu_conflict"})
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            Several nodes report the same GPU:
            {{- range query `promalloc:node_trouble{problem="gpu_conflict"}` | sortByLabel "node" }}
            {{ .Labels.node }}{{ end }}
          runbook: docs/alerts.md#promallocgpuconflict

      - alert: PromallocGpuDriverDown
        expr: max by (node) (promalloc:node_trouble{problem="no_driver"})
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: The GPU driver of {{ $labels.node }} does not answer
          runbook: docs/alerts.md#promallocgpudriverdown

      # A faulty GPU that then goes missing stays in this alert, and does not also fire PromallocGpuMissing.
      - alert: PromallocGpuFault
        expr: |
          max by (node, uuid) (
            promalloc_allocator_gpu_trouble{problem="fault"}
            or promalloc_allocator_gpu_trouble{problem="missing"}
            and on (uuid) ALERTS{alertname="PromallocGpuFault", alertstate="firing"}
          )
        for: 1m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} in {{ $labels.node }} has a hardware fault"
          runbook: docs/alerts.md#promallocgpufault

      - alert: PromallocGpuMissing
        expr: |
          max by (node, uuid) (promalloc_allocator_gpu_trouble{problem="missing"})
          unless on (uuid) ALERTS{alertname="PromallocGpuFault", alertstate="firing"}
        for: 1m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} is missing from {{ $labels.node }}"
          runbook: docs/alerts.md#promallocgpumissing

      # One alert per node, because one broken fan heats every GPU.
      - alert: PromallocGpuOverheating
        expr: max by (node) (promalloc_allocator_hot_gpu_celsius) > 85
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: A GPU in {{ $labels.node }} is at {{ $value }} °C
          runbook: docs/alerts.md#promallocgpuoverheating

      - alert: PromallocLeaseOveruse
        expr: max by (lease, user) (promalloc_allocator_lease_overuse_ratio) > 1.1
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: Lease {{ $labels.lease }} of {{ $labels.user }} uses more than it was granted
          runbook: docs/alerts.md#promallocleaseoveruse

      # One alert per node and intruder, because one stray job may run on many GPUs.
      - alert: PromallocGpuIntruder
        expr: |
          label_replace(
            sum by (node, intruder) (max without (job, instance) (promalloc_allocator_gpu_intruder_processes)) > 0,
            "user", "$1", "intruder", "(.*)"
          )
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.intruder }} runs processes on a GPU of {{ $labels.node }} that another lease holds"
          runbook: docs/alerts.md#promallocgpuintruder

      - alert: PromallocLeaseOverstay
        expr: max by (lease, user) (promalloc_allocator_lease_overstay_seconds) > 120
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: Lease {{ $labels.lease }} of {{ $labels.user }} was told to leave, and has not
          runbook: docs/alerts.md#promallocleaseoverstay

      - alert: PromallocLeaseOvertime
        expr: |
          max by (lease, user) (promalloc_allocator_waste_seconds{kind="overtime"}) > 600
          unless on (lease) promalloc_allocator_lease_overstay_seconds
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: Lease {{ $labels.lease }} of {{ $labels.user }} is still running after its time limit
          runbook: docs/alerts.md#promallocleaseovertime

      - alert: PromallocGpuParked
        expr: max by (lease, user, node) (promalloc_allocator_waste_seconds{kind="parked"}) > 3600
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.user }} has held GPU memory on {{ $labels.node }} for over an hour with no load"
          runbook: docs/alerts.md#promallocgpuparked

      - alert: PromallocLeaseReclaimDue
        expr: min by (lease, user) (promalloc_allocator_lease_reclaim_seconds)
        labels: {severity: info}
        annotations:
          summary: Lease {{ $labels.lease }} of {{ $labels.user }} is unused, and will be taken back
          runbook: docs/alerts.md#promallocleasereclaimdue

      - alert: PromallocLeaseLostNode
        expr: max by (lease, user) (promalloc_allocator_lease_trouble{problem="node_rebooted"})
        for: 10m
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: Lease {{ $labels.lease }} of {{ $labels.user }} lost its processes in a reboot, and still has its GPUs
          runbook: docs/alerts.md#promallocleaselostnode

      - alert: PromallocUserStarved
        expr: |
          max by (user) (promalloc_allocator_user_wait_seconds) > 43200
          unless on (user) max_over_time(promalloc_allocator_granted_gpus[12h])
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} has waited for over 12 hours, and has had no GPU in that time"
          runbook: docs/alerts.md#promallocuserstarved

      - alert: PromallocLongWait
        expr: |
          max by (user) (promalloc_allocator_user_wait_seconds) > 259200
          and on (user) max_over_time(promalloc_allocator_granted_gpus[12h])
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: A job of {{ $labels.user }} has waited for over 3 days
          runbook: docs/alerts.md#promalloclongwait

      - alert: PromallocManyPreemptions
        expr: |
          sum(increase(promalloc_allocator_preemptions_total[1h])) > 10
          and sum(increase(promalloc_allocator_preemptions_total[1h]))
            > max(avg_over_time(promalloc_allocator_leases{state="active"}[1h]))
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: More jobs were preempted in the last hour than run at once
          runbook: docs/alerts.md#promallocmanypreemptions

      - alert: PromallocReservationAtRisk
        expr: max(promalloc_allocator_reservations{state="at_risk"}) > 0
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: A reservation has lost a node or a GPU, and cannot move
          runbook: docs/alerts.md#promallocreservationatrisk

      - alert: PromallocLeaseIdle
        expr: max by (lease, user) (promalloc_allocator_lease_idle_seconds) > 3600
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: Lease {{ $labels.lease }} of {{ $labels.user }} has been idle for over an hour
          runbook: docs/alerts.md#promallocleaseidle
