apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-site
data:
  site.toml: {{ quote .Values.site }}
