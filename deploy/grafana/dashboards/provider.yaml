apiVersion: 1
providers:
  - {name: tarry, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
