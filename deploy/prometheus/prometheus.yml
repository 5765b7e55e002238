# The Prometheus configuration for docker-compose.yml. Paths are relative to this file.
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
        refresh_interval: 30s # in case Prometheus's file watcher misses an edit

  # The alerts need this job, because they read the allocator's own metrics.
  - job_name: promalloc-allocator
    static_configs:
      - targets: ["127.0.0.1:10836"]
