apiVersion: 1
providers:
  - name: promalloc
    type: file
    options:
      path: /etc/grafana/dashboards
