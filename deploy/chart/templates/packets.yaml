{{- if .Values.packets.enabled }}
{{- if and .Values.packets.taps (not .Values.packets.nodeSelector) }}
{{- fail "packets.taps needs packets.nodeSelector, for the node that the taps are cabled to" }}
{{- end }}
{{- $args := list "collect" "packets" }}
{{- range $name, $interface := .Values.packets.taps | default (dict "node.$(HOPLENS_NODE)" "any") }}
{{- $args = concat $args (list "--tap" (printf "%s=%s" $name $interface)) }}
{{- end }}
{{- $pod := dict "root" $ "part" "packets" "port" 9742 "args" $args "onNode" true }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hoplens.metadata" $pod | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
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
          securityContext:
            # Kubernetes makes an added capability effective for user 0 only. It gets no other.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_RAW]}
      volumes:
        {{- include "hoplens.volumes" $pod | nindent 8 }}
{{- end }}
