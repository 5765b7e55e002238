# Checks when each alert fires, and what it says. Run: promtool test rules rules/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 10s

tests:
  - name: a dead node fires after 20 s, and clears 2 minutes after its return
    interval: 1m
    input_series:
      - &informed {series: promalloc_allocator_telemetry_up, values: 1x60}
      - series: promalloc_allocator_node_trouble{node="a",problem="down"}
        values: 1 stale
    alert_rule_test:
      - {alertname: PromallocNodeDown, eval_time: 10s, exp_alerts: []}
      - alertname: PromallocNodeDown
        eval_time: 20s
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: a is down
              runbook: docs/alerts.md#promallocnodedown
      - {alertname: PromallocNodeDown, eval_time: 3m10s, exp_alerts: []}

  - name: three short outages
    interval: 15s
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="down"}
        values: 1 stale _ 1 stale _ 1 stale
    alert_rule_test:
      - {alertname: PromallocNodeFlapping, eval_time: 80s, exp_alerts: []}
      - alertname: PromallocNodeFlapping
        eval_time: 140s
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a keeps going down and coming back
              runbook: docs/alerts.md#promallocnodeflapping

  - name: a stale node
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="stale"}
        values: 1x5
    alert_rule_test:
      - {alertname: PromallocNodeStale, eval_time: 4m50s, exp_alerts: []}
      - alertname: PromallocNodeStale
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a has stale or incomplete metrics
              runbook: docs/alerts.md#promallocnodestale

  - name: a failing probe
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="unreachable"}
        values: 1x2
    alert_rule_test:
      - {alertname: PromallocNodeUnreachable, eval_time: 1m50s, exp_alerts: []}
      - alertname: PromallocNodeUnreachable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a is scraped, but its address does not answer
              runbook: docs/alerts.md#promallocnodeunreachable

  - name: a target that never answers
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="provisioning"}
        values: 1x15
    alert_rule_test:
      - {alertname: PromallocNodeNeverSeen, eval_time: 14m50s, exp_alerts: []}
      - alertname: PromallocNodeNeverSeen
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a has never had a complete scrape
              runbook: docs/alerts.md#promallocnodeneverseen

  - name: most of the fleet is down
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_expected_nodes
        values: 10x2
      - series: promalloc_allocator_silent_nodes
        values: 5 6 6
    alert_rule_test:
      - {alertname: PromallocFleetDown, eval_time: 80s, exp_alerts: []}
      - alertname: PromallocFleetDown
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 6 nodes have stopped reporting
              runbook: docs/alerts.md#promallocfleetdown

  - name: both nodes of a two-node fleet are down
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_expected_nodes
        values: 2x2
      - series: promalloc_allocator_silent_nodes
        values: 1 2 2
    alert_rule_test:
      - {alertname: PromallocFleetDown, eval_time: 80s, exp_alerts: []}
      - alertname: PromallocFleetDown
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 2 nodes have stopped reporting
              runbook: docs/alerts.md#promallocfleetdown

  - name: one name on two machines
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="name_conflict"}
        values: 1x2
    alert_rule_test:
      - {alertname: PromallocNameConflict, eval_time: 1m50s, exp_alerts: []}
      - alertname: PromallocNameConflict
        eval_time: 2m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: Two machines report the node name a
              runbook: docs/alerts.md#promallocnameconflict

  - name: one GPU on two nodes
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="gpu_conflict"}
        values: 1x2
      - series: promalloc_allocator_node_trouble{node="b",problem="gpu_conflict"}
        values: 1x2
    alert_rule_test:
      - {alertname: PromallocGpuConflict, eval_time: 1m50s, exp_alerts: []}
      - alertname: PromallocGpuConflict
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Several nodes report the same GPU: a b"
              runbook: docs/alerts.md#promallocgpuconflict

  - name: a hung driver
    interval: 1m
    input_series:
      - *informed
      - series: promalloc_allocator_node_trouble{node="a",problem="no_driver"}
        values: 1x2
    alert_rule_test:
      - {alertname: PromallocGpuDriverDown, eval_time: 1m50s, exp_alerts: []}
      - alertname: PromallocGpuDriverDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The GPU driver of a does not answer
              runbook: docs/alerts.md#promallocgpudriverdown

  - name: a faulty GPU
    interval: 1m
    input_series:
      - series: promalloc_allocator_gpu_trouble{node="a",uuid="GPU-1",problem="fault",reason="xid_48"}
        values: 1x1
    alert_rule_test:
      - {alertname: PromallocGpuFault, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocGpuFault
        eval_time: 1m
        exp_alerts:
          - exp_labels: {node: a, uuid: GPU-1, severity: warning}
            exp_annotations:
              summary: GPU-1 in a has a hardware fault
              runbook: docs/alerts.md#promallocgpufault

  - name: a GPU off the bus
    interval: 1m
    input_series:
      - series: promalloc_allocator_gpu_trouble{node="a",uuid="GPU-1",problem="missing",reason="lost"}
        values: 1x1
    alert_rule_test:
      - {alertname: PromallocGpuMissing, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocGpuMissing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {node: a, uuid: GPU-1, severity: warning}
            exp_annotations:
              summary: GPU-1 is missing from a
              runbook: docs/alerts.md#promallocgpumissing

  - name: two hot GPUs, and a warm one elsewhere
    interval: 1m
    input_series:
      - series: promalloc_allocator_hot_gpu_celsius{node="a",uuid="GPU-0"}
        values: 88x5
      - series: promalloc_allocator_hot_gpu_celsius{node="a",uuid="GPU-1"}
        values: 91x5
      - series: promalloc_allocator_hot_gpu_celsius{node="b",uuid="GPU-2"}
        values: 84x5
    alert_rule_test:
      - {alertname: PromallocGpuOverheating, eval_time: 4m50s, exp_alerts: []}
      - alertname: PromallocGpuOverheating
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: A GPU in a is at 91 °C
              runbook: docs/alerts.md#promallocgpuoverheating

  - name: one lease far over its grant, and one barely
    interval: 1m
    input_series:
      - series: promalloc_allocator_lease_overuse_ratio{lease="x",user="ada",resource="memory"}
        values: 2x5
      - series: promalloc_allocator_lease_overuse_ratio{lease="y",user="ada",resource="memory"}
        values: 1.05x5
    alert_rule_test:
      - {alertname: PromallocLeaseOveruse, eval_time: 4m50s, exp_alerts: []}
      - alertname: PromallocLeaseOveruse
        eval_time: 5m
        exp_alerts:
          - exp_labels: {lease: x, user: ada, severity: warning}
            exp_annotations:
              summary: Lease x of ada uses more than it was granted
              runbook: docs/alerts.md#promallocleaseoveruse

  - name: a lease that will not leave
    interval: 1m
    input_series:
      - series: promalloc_allocator_lease_overstay_seconds{lease="x",user="ada"}
        values: 70+60x1
    alert_rule_test:
      - {alertname: PromallocLeaseOverstay, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocLeaseOverstay
        eval_time: 1m
        exp_alerts:
          - exp_labels: {lease: x, user: ada, severity: warning}
            exp_annotations:
              summary: Lease x of ada was told to leave, and has not
              runbook: docs/alerts.md#promallocleaseoverstay

  - name: a lease whose node has rebooted
    interval: 1m
    input_series:
      - series: promalloc_allocator_lease_trouble{lease="x",user="ada",problem="node_rebooted",node="a"}
        values: 1x11
      - series: promalloc_allocator_lease_trouble{lease="y",user="ada",problem="node_silent",node="b"}
        values: 1x11
    alert_rule_test:
      - {alertname: PromallocLeaseLostNode, eval_time: 9m, exp_alerts: []}
      - alertname: PromallocLeaseLostNode
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: info, lease: x, user: ada}
            exp_annotations:
              summary: Lease x of ada lost its processes in a reboot, and still has its GPUs
              runbook: docs/alerts.md#promallocleaselostnode

  - name: a long wait is starvation only for a user who has had nothing
    interval: 1m
    input_series:
      - series: promalloc_allocator_user_wait_seconds{user="ada",team="t"}
        values: 43150+60x1
      - series: promalloc_allocator_user_wait_seconds{user="bo",team="t"}
        values: 259150+60x1
      - series: promalloc_allocator_granted_gpus{user="bo"}
        values: 4 stale
    alert_rule_test:
      - {alertname: PromallocUserStarved, eval_time: 0m, exp_alerts: []}
      - {alertname: PromallocLongWait, eval_time: 0m, exp_alerts: []}
      - alertname: PromallocUserStarved
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, user: ada}
            exp_annotations:
              summary: ada has waited for over 12 hours, and has had no GPU in that time
              runbook: docs/alerts.md#promallocuserstarved
      - alertname: PromallocLongWait
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: info, user: bo}
            exp_annotations:
              summary: A job of bo has waited for over 3 days
              runbook: docs/alerts.md#promalloclongwait

  - name: more preemptions in an hour than there are jobs
    interval: 1m
    input_series:
      - series: promalloc_allocator_preemptions_total
        values: 0+1x30
      - series: promalloc_allocator_leases{state="active"}
        values: 20x30
    alert_rule_test:
      - {alertname: PromallocManyPreemptions, eval_time: 15m, exp_alerts: []}
      - alertname: PromallocManyPreemptions
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More jobs were preempted in the last hour than run at once
              runbook: docs/alerts.md#promallocmanypreemptions

  - name: a reservation that cannot move
    interval: 1m
    input_series:
      - series: promalloc_allocator_reservations{state="at_risk"}
        values: 0 1x6
      - series: promalloc_allocator_reservations{state="confirmed"}
        values: 3x7
    alert_rule_test:
      - {alertname: PromallocReservationAtRisk, eval_time: 5m, exp_alerts: []}
      - alertname: PromallocReservationAtRisk
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A reservation has lost a node or a GPU, and cannot move
              runbook: docs/alerts.md#promallocreservationatrisk

  - name: an idle lease
    interval: 1m
    input_series:
      - series: promalloc_allocator_lease_idle_seconds{lease="x",user="ada"}
        values: 3550+60x1
    alert_rule_test:
      - {alertname: PromallocLeaseIdle, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocLeaseIdle
        eval_time: 1m
        exp_alerts:
          - exp_labels: {lease: x, user: ada, severity: info}
            exp_annotations:
              summary: Lease x of ada has been idle for over an hour
              runbook: docs/alerts.md#promallocleaseidle

  - name: waste
    interval: 1m
    input_series:
      - series: promalloc_allocator_waste_seconds{kind="parked",user="bob",node="a"}
        values: 3550+60x1
      - series: promalloc_allocator_waste_seconds{kind="overtime",lease="x",user="ada",node="a"}
        values: 550+60x1
      - series: promalloc_allocator_lease_reclaim_seconds{lease="y",user="{{ eve }}"}
        values: _ 3000
    alert_rule_test:
      - {alertname: PromallocGpuParked, eval_time: 50s, exp_alerts: []}
      - {alertname: PromallocLeaseOvertime, eval_time: 50s, exp_alerts: []}
      - {alertname: PromallocLeaseReclaimDue, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocGpuParked
        eval_time: 1m
        exp_alerts:
          - exp_labels: {node: a, user: bob, severity: info}
            exp_annotations:
              summary: bob has held GPU memory on a for over an hour with no load
              runbook: docs/alerts.md#promallocgpuparked
      - alertname: PromallocLeaseOvertime
        eval_time: 1m
        exp_alerts:
          - exp_labels: {lease: x, user: ada, severity: warning}
            exp_annotations:
              summary: Lease x of ada is still running after its time limit
              runbook: docs/alerts.md#promallocleaseovertime
      - alertname: PromallocLeaseReclaimDue
        eval_time: 1m
        exp_alerts:
          - exp_labels: {lease: "y", user: "{{ eve }}", severity: info}
            exp_annotations:
              summary: Lease y of {{ eve }} is unused, and will be taken back
              runbook: docs/alerts.md#promallocleasereclaimdue

  - name: rejected rules
    interval: 1m
    input_series:
      - series: promalloc_allocator_rules_valid
        values: 0x1
    alert_rule_test:
      - {alertname: PromallocRulesRejected, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocRulesRejected
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The rules file is invalid, so the last valid rules are still in use
              runbook: docs/alerts.md#promallocrulesrejected

  - name: an unwritable database
    interval: 1m
    input_series:
      - series: promalloc_allocator_store_up
        values: 0x1
    alert_rule_test:
      - {alertname: PromallocStoreUnwritable, eval_time: 20s, exp_alerts: []}
      - alertname: PromallocStoreUnwritable
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The lease database cannot be written
              runbook: docs/alerts.md#promallocstoreunwritable

  - name: no telemetry
    interval: 1m
    input_series:
      - series: promalloc_allocator_telemetry_up
        values: 0x1
    alert_rule_test:
      - {alertname: PromallocTelemetryDown, eval_time: 20s, exp_alerts: []}
      - alertname: PromallocTelemetryDown
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The allocator cannot read Prometheus, or finds no node in it
              runbook: docs/alerts.md#promalloctelemetrydown

  - name: a dead allocator
    interval: 1m
    input_series:
      - series: up{job="promalloc-allocator",instance="x:10836"}
        values: 0x1
    alert_rule_test:
      - {alertname: PromallocAllocatorDown, eval_time: 20s, exp_alerts: []}
      - alertname: PromallocAllocatorDown
        eval_time: 30s
        exp_alerts:
          - exp_labels: {job: promalloc-allocator, instance: "x:10836", severity: critical}
            exp_annotations:
              summary: The allocator does not answer, or is not scraped
              runbook: docs/alerts.md#promallocallocatordown

  - name: an allocator that is no longer scraped
    interval: 1m
    input_series:
      - series: promalloc_allocator_store_up
        values: 1 stale
    alert_rule_test:
      - {alertname: PromallocAllocatorDown, eval_time: 80s, exp_alerts: []}
      - alertname: PromallocAllocatorDown
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The allocator does not answer, or is not scraped
              runbook: docs/alerts.md#promallocallocatordown

  - name: a failing signal fires, but not while Prometheus itself is unreachable
    interval: 1m
    input_series:
      - series: promalloc_allocator_telemetry_up
        values: 0 0 0 1 1
      - series: promalloc_allocator_failing_signals
        values: 1x4
    alert_rule_test:
      - {alertname: PromallocSignalFailing, eval_time: 3m50s, exp_alerts: []}
      - alertname: PromallocSignalFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A signal's query is failing, so rules that require the signal exclude every node
              runbook: docs/alerts.md#promallocsignalfailing

  - name: a clock that jumps
    interval: 1m
    input_series:
      - series: promalloc_allocator_clock_steady
        values: 1 0 1
    alert_rule_test:
      - {alertname: PromallocClockUnsteady, eval_time: 50s, exp_alerts: []}
      - alertname: PromallocClockUnsteady
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The clock of the allocator's machine has jumped, or disagrees with the lease database
              runbook: docs/alerts.md#promallocclockunsteady
      - {alertname: PromallocClockUnsteady, eval_time: 2m, exp_alerts: []}

  - name: jobs with lease ids that are not in the database
    interval: 1m
    input_series:
      - series: promalloc_allocator_unknown_leases
        values: 0 3 3
    alert_rule_test:
      - {alertname: PromallocUnknownLeases, eval_time: 80s, exp_alerts: []}
      - alertname: PromallocUnknownLeases
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Running jobs have lease ids that are not in the allocator's database
              runbook: docs/alerts.md#promallocunknownleases

  - name: a stray job on two leased GPUs is one alert
    interval: 1m
    input_series:
      - series: promalloc_allocator_gpu_intruder_processes{node="a",uuid="GPU-0",index="0",lease="k1",user="ada",intruder="bob"}
        values: 1x2
      - series: promalloc_allocator_gpu_intruder_processes{node="a",uuid="GPU-1",index="1",lease="k2",user="eve",intruder="bob"}
        values: 2x2
    alert_rule_test:
      - {alertname: PromallocGpuIntruder, eval_time: 1m50s, exp_alerts: []}
      - alertname: PromallocGpuIntruder
        eval_time: 2m
        exp_alerts:
          - exp_labels: {node: a, intruder: bob, user: bob, severity: warning}
            exp_annotations:
              summary: bob runs processes on a GPU of a that another lease holds
              runbook: docs/alerts.md#promallocgpuintruder
