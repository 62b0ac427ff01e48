apiVersion: 1
providers:
  - name: streamrl
    type: file
    options: {path: /etc/grafana/dashboards}
