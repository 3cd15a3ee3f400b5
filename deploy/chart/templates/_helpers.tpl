{{/*
Each takes a dict: root (the chart's context), part (its key in the values), name (if it differs), port,
and onNode for a pod on its node's network.
*/}}

{{- define "hoplens.name" -}}
{{ .root.Release.Name }}-{{ .name | default .part }}
{{- end }}

{{/* Cluster-wide objects of two releases must not clash. */}}
{{- define "hoplens.clusterName" -}}
{{ .root.Release.Namespace }}-{{ include "hoplens.name" . }}
{{- end }}

{{- define "hoplens.selector" -}}
app.kubernetes.io/name: hoplens-{{ .name | default .part }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- end }}

{{- define "hoplens.metadata" -}}
name: {{ include "hoplens.name" . }}
labels:
  {{- include "hoplens.selector" . | nindent 2 }}
{{- end }}

{{- define "hoplens.scraped" -}}
{{- if or (not .onNode) .root.Values.metrics.onNodeAddress }}true{{ end }}
{{- end }}

{{- define "hoplens.podMetadata" -}}
labels:
  {{- include "hoplens.selector" . | nindent 2 }}
  hoplens/role: other
  {{- if include "hoplens.scraped" . }}
  hoplens/metrics: {{ .root.Release.Name | quote }}
  {{- end }}
annotations:
  {{- if include "hoplens.scraped" . }}
  prometheus.io/scrape: "true"
  prometheus.io/port: {{ .port | quote }}
  {{- end }}
  # Files are read once, so a change must make a new pod.
  checksum/site: {{ .root.Values.site | sha256sum }}
{{- end }}

{{- define "hoplens.pod" -}}
{{- $own := index .root.Values .part -}}
enableServiceLinks: false
{{- if .onNode }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
securityContext:
  runAsNonRoot: {{ not .onNode }}
  seccompProfile: {type: RuntimeDefault}
{{- with merge (dict) (.nodeSelector | default dict) ($own.nodeSelector | default dict) }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with pick $own "tolerations" "priorityClassName" }}
{{ toYaml . }}
{{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* It also takes args, and may take image, env, secrets and mounts. */}}
{{- define "hoplens.container" -}}
{{- $values := .root.Values -}}
{{- $own := index $values .part -}}
{{- $registry := required "set image.registry to where you pushed the images" $values.image.registry -}}
{{- $host := ternary "[$(POD_IP)]" "127.0.0.1" (ne (include "hoplens.scraped" .) "") -}}
name: {{ .part }}
image: {{ printf "%s/%s:%v" $registry (.image | default "hoplens") ($values.image.tag | default .root.Chart.AppVersion) | quote }}
args: {{ concat .args (list "--listen" (printf "%s:%d" (ternary $host "0.0.0.0" (not (not .onNode))) .port)) ($own.args | default list) | toJson }}
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: HOPLENS_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: HOPLENS_CONFIG, value: /etc/hoplens/site.toml}
  - {name: HOPLENS_KAFKA, value: {{ required "set kafka.address to your brokers" $values.kafka.address | quote }}}
  {{- range $name, $value := merge (dict) ($own.env | default dict) (.env | default dict) }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
envFrom:
  {{- range prepend (.secrets | default list) $values.kafka.secret | compact }}
  - secretRef: {name: {{ quote . }}, optional: true}
  {{- end }}
ports:
  - {name: metrics, containerPort: {{ .port }}}
# /healthz fails while Kafka or ClickHouse is away, which a restart would not mend.
readinessProbe:
  httpGet: {path: /healthz, port: metrics{{ if not (include "hoplens.scraped" .) }}, host: 127.0.0.1{{ end }}}
  timeoutSeconds: 5
{{- if not .onNode }}
# Not /metrics, which takes seconds for a large fleet.
startupProbe:
  tcpSocket: {port: metrics}
  failureThreshold: 60
livenessProbe:
  tcpSocket: {port: metrics}
  timeoutSeconds: 10
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
resources: {{ toJson $own.resources }}
volumeMounts:
  - {name: site, mountPath: /etc/hoplens, readOnly: true}
  - {name: state, mountPath: /var/lib/hoplens}
  - {name: scratch, mountPath: /tmp}
  {{- if $values.certificates }}
  - {name: certificates, mountPath: /etc/hoplens-certificates, readOnly: true}
  {{- end }}
  {{- range .mounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* A collector on a node keeps its spool there, so that it outlives the pod. */}}
{{- define "hoplens.volumes" -}}
- {name: site, configMap: {name: {{ .root.Release.Name }}-site}}
- {name: scratch, emptyDir: {sizeLimit: 256Mi}}
{{- if .onNode }}
- {name: state, hostPath: {path: /var/lib/{{ .root.Release.Name }}-{{ .part }}, type: DirectoryOrCreate}}
{{- else }}
- {name: state, emptyDir: {}}
{{- end }}
{{- with .root.Values.certificates }}
- {name: certificates, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{- define "hoplens.database" -}}
{{- $url := required "set clickhouse.url to your server" .Values.clickhouse.url -}}
{{- if contains "@" $url }}
{{- fail "clickhouse.url may not hold a login: put it in the Secret that clickhouse.secret names" }}
{{- end }}
{{- $url }}
{{- end }}
