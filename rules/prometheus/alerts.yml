groups:
  - name: promalloc-nodes
    # Prometheus's default interval of 1m would alone use up the minute.
    interval: 5s
    rules:
      # Fires within a minute at a scrape interval of up to 15s, but not for one failed scrape.
      - alert: PromallocNodeDown
        expr: up{job="promalloc"} == 0
        for: 20s
        labels:
          severity: critical
        annotations:
          summary: The exporter at {{ $labels.instance }} does not answer
          description: The node gets no new work, and keeps its leases. Check the machine, then its promalloc-exporter.
