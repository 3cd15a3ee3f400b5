{{- $monitor := .Values.metrics.podMonitor }}
{{- if and $monitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $monitor.labels }}
spec:
  selector:
    matchLabels: {hoplens/metrics: {{ quote .Release.Name }}}
  podMetricsEndpoints:
    # The workers' own labels, such as service and node, name what was measured.
    - {port: metrics, honorLabels: true}
{{- end }}
