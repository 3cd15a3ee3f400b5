{{- if and .Values.metrics.alertRules (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.metrics.labels }}
spec: {{ .Files.Get "files/alerts.yaml" | fromYaml | toJson }}
{{- end }}
