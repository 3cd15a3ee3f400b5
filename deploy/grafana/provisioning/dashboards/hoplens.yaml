apiVersion: 1
providers:
  - name: hoplens
    folder: hoplens
    type: file
    options:
      path: /etc/grafana/dashboards
