# Prometheus as docker-compose.yml runs it.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
