# promtool test rules rules/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 5s

tests:
  - name: a dead node fires within a minute of its last answer, and clears when it returns
    interval: 15s
    input_series:
      - series: up{job="promalloc",instance="dead:10835"}
        values: 1 0 0 0 0 0 1
      - series: up{job="promalloc",instance="alive:10835"}
        values: 1 1 1 1 1 1 1
    alert_rule_test:
      - alertname: PromallocNodeDown
        eval_time: 45s # leaves room for the scrape's timeout of 10s
        exp_alerts:
          - exp_labels: {job: promalloc, instance: "dead:10835", severity: critical}
            exp_annotations:
              summary: The exporter at dead:10835 does not answer
              description: The node gets no new work, and keeps its leases. Check the machine, then its promalloc-exporter.
      - {alertname: PromallocNodeDown, eval_time: 90s, exp_alerts: []}

  - name: one failed scrape is not an outage
    interval: 15s
    input_series:
      - series: up{job="promalloc",instance="blip:10835"}
        values: 1 0 1
    alert_rule_test:
      - {alertname: PromallocNodeDown, eval_time: 25s, exp_alerts: []}

  - name: other jobs are not nodes
    interval: 15s
    input_series:
      - series: up{job="promalloc-allocator",instance="allocator:10836"}
        values: 0 0 0 0 0
    alert_rule_test:
      - {alertname: PromallocNodeDown, eval_time: 60s, exp_alerts: []}
