apiVersion: v1
kind: Namespace
metadata:
  name: hoplens
  labels:
    # The collectors use the node's network and read its /proc and /sys.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hoplens
data:
  HOPLENS_KAFKA: kafka.kafka.svc:9092
  HOPLENS_DB: http://clickhouse.clickhouse.svc:8123
  HOPLENS_CONFIG: /etc/hoplens/site.toml
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hoplens-site
data:
  site.toml: |
    servers = [":8000"]

    [taps.edge]
    [taps.cluster]
