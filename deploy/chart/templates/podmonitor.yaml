{{- if and .Values.metrics.podMonitor (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  selector:
    matchLabels: {hoplens/metrics: {{ quote .Release.Name }}}
  podMetricsEndpoints:
    # The workers' own labels, such as service and node, name what was measured.
    - {port: metrics, honorLabels: true}
{{- end }}
