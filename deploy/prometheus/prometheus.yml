# Prometheus as docker-compose.yml runs it. Paths are relative to this file.
global:
  scrape_interval: 5s

rule_files:
  - ../../rules/prometheus/alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: promalloc
    file_sd_configs:
      - files: [nodes.yml]
        refresh_interval: 30s # a file watcher can miss a save

  # The alerts are made from this job's series.
  - job_name: promalloc-allocator
    static_configs:
      - targets: ["127.0.0.1:10836"]
