{{- if .Values.mitigate.enabled }}
{{- $pod := dict "root" $ "part" "mitigate" "port" 9744 "args" (list "mitigate" "--policy" "/etc/hoplens-policy/policy.toml") }}
{{- $_ := set $pod "env" (dict "HOPLENS_DB" (include "hoplens.database" $)) }}
{{- $_ := set $pod "secrets" (list .Values.clickhouse.secret .Values.mitigate.secret) }}
{{- $_ := set $pod "mounts" (list (dict "name" "policy" "mountPath" "/etc/hoplens-policy" "readOnly" true)) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hoplens.metadata" $pod | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
data:
  policy.toml: {{ quote .Values.mitigate.policy }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hoplens.metadata" $pod | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "hoplens.selector" $pod | nindent 6 }}
  template:
    metadata:
      {{- include "hoplens.podMetadata" $pod | nindent 6 }}
        checksum/policy: {{ .Values.mitigate.policy | sha256sum }}
    spec:
      {{- include "hoplens.pod" $pod | nindent 6 }}
      serviceAccountName: {{ include "hoplens.name" $pod }}
      # An action under way is finished first: two calls of up to 60 s each.
      terminationGracePeriodSeconds: 150
      containers:
        - {{ include "hoplens.container" $pod | indent 10 | trim }}
      volumes:
        {{- include "hoplens.volumes" $pod | nindent 8 }}
        - {name: policy, configMap: {name: {{ .Release.Name }}-policy}}
{{- end }}
