# A one-machine cluster: see docs/how-to/run-with-compose.md. For GPUs, add docker-compose.gpu.yml.
#
# All services use the host's network, so that an address means the same to them as to a job.
# They listen on 127.0.0.1 only, because none of them authenticates callers. The manual shows how to add tokens.
name: promalloc

services:
  exporter:
    build: {context: ., dockerfile: deploy/Dockerfile, target: exporter}
    command:
      - --listen=127.0.0.1:10835
      - --address=${PROMALLOC_NODE_ADDRESS:-127.0.0.1} # where other nodes reach this host
      - --limits=host # jobs do not run in this container
      - --state-dir=/var/lib/promalloc
      - --disk=/etc/passwd # mounted from the host's root file system, whereas / is Docker's storage
    network_mode: host
    uts: host
    pid: host # jobs run on the host, and NVML reports the host's pids
    volumes:
      - exporter-state:/var/lib/promalloc
      - /etc/passwd:/etc/passwd:ro # lets the exporter turn user ids into names
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/promalloc/deploy/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    network_mode: host
    volumes:
      # Mount folders, not files: a mounted file keeps its old content after an editor replaces it.
      - ./deploy/prometheus:/etc/promalloc/deploy/prometheus:ro
      - ./rules:/etc/promalloc/rules:ro
      - prometheus-data:/prometheus
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/promalloc/deploy/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # otherwise it listens for peers on every address
    network_mode: host
    volumes:
      - ./deploy/alertmanager:/etc/promalloc/deploy/alertmanager:ro
      - alertmanager-data:/alertmanager
    restart: unless-stopped

  allocator:
    build: {context: ., dockerfile: deploy/Dockerfile, target: allocator}
    command:
      - serve
      - --prometheus=http://127.0.0.1:9090
      - --rules=/etc/promalloc/rules/default.yaml
      - --db=/var/lib/promalloc/leases.db
      - --listen=127.0.0.1:10836
    network_mode: service:prometheus
    volumes:
      - ./rules:/etc/promalloc/rules:ro
      - leases:/var/lib/promalloc
    healthcheck:
      test:
        - CMD
        - python
        - -c
        # urllib is avoided because it would send this through a proxy named in the environment.
        - |
          import http.client, sys
          allocator = http.client.HTTPConnection("127.0.0.1:10836")
          allocator.request("GET", "/-/ready")
          sys.exit(allocator.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 1m
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      # Read-only, with no account, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Each of these would contact the internet.
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    network_mode: host
    volumes:
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
    restart: unless-stopped

volumes:
  alertmanager-data:
  exporter-state:
  leases:
  prometheus-data:
