# Nodes that went down and up in the last day get work only when steadier ones are full. Needs Prometheus.
version: 1

signals:
  flaps:
    query: changes(up{job="promalloc"}[24h])
    missing: 0

rules:
  - name: steady-nodes-first
    prefer:
      - low: signal.flaps
