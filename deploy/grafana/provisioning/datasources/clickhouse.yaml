apiVersion: 1
datasources:
  - name: hoplens
    uid: hoplens
    type: grafana-clickhouse-datasource
    isDefault: true
    jsonData:
      host: clickhouse
      port: 9000
      protocol: native
      username: reader
      defaultDatabase: hoplens
    secureJsonData:
      password: $READER_PASSWORD
