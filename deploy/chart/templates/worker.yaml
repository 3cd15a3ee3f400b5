{{- $pod := dict "root" $ "part" "worker" "port" 9741 "args" (list "worker") }}
{{- $_ := set $pod "env" (dict "HOPLENS_DB" (include "hoplens.database" $)) }}
{{- $_ := set $pod "secrets" (list .Values.clickhouse.secret) }}
{{- if .Values.otlp.endpoint }}
{{- $_ := set $pod "args" (list "worker" "--otlp" .Values.otlp.endpoint "--otlp-share" (toString .Values.otlp.share)) }}
{{- $_ := set $pod "secrets" (append $pod.secrets .Values.otlp.secret) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hoplens.metadata" $pod | nindent 2 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  # Workers of two releases must not share a pipeline. Kafka holds the rows meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "hoplens.selector" $pod | nindent 6 }}
  template:
    metadata:
      {{- include "hoplens.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "hoplens.pod" $pod | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - {{ include "hoplens.container" $pod | indent 10 | trim }}
      volumes:
        {{- include "hoplens.volumes" $pod | nindent 8 }}
