{{- /*
Before it unloads a driver or changes MIG, the GPU Operator (26.7 on) sets the node's label
nvidia.com/gpu.deploy.client to another value than true, and waits for the pods whose nodeSelector has that key.
It does not wait for those that use an affinity, and a nodeSelector matches no node that lacks the label. So
there is one DaemonSet for the nodes with the label and one for the other GPU nodes.
*/}}
{{- if .Values.host.enabled }}
{{- $host := .Values.host }}
{{- $client := "nvidia.com/gpu.deploy.client" }}
{{- $env := dict "HOPLENS_SPOOL_MB" "256" "NVIDIA_VISIBLE_DEVICES" (ternary "void" "all" (empty $host.runtimeClassName)) }}
{{- $mounts := list (dict "name" "root" "mountPath" "/host" "readOnly" true "mountPropagation" "HostToContainer") }}
{{- if not $host.runtimeClassName }}
{{- $mounts = append $mounts (dict "name" "devices" "mountPath" "/dev") }}
{{- else if $host.mig }}
{{- $_ := set $env "NVIDIA_MIG_MONITOR_DEVICES" "all" }}
{{- end }}
{{- range $name, $selector := dict "host" (dict $client "true") "host-unmanaged" dict }}
{{- $pod := dict "root" $ "part" "host" "name" $name "port" 9743 "onNode" true "image" "hoplens-host" }}
{{- $pod = merge $pod (dict "args" (list "collect" "host" "--root" "/host") "env" $env "mounts" $mounts "nodeSelector" $selector) }}
---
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
      {{- if not $selector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $host.gpuNodeLabels }}
              - matchExpressions:
                  - {key: {{ quote . }}, operator: Exists}
                  - {key: {{ quote . }}, operator: NotIn, values: ["false"]}
                  - {key: {{ $client }}, operator: DoesNotExist}
                  # An older operator pauses only its own pods. This one leaves with them.
                  - key: nvidia.com/gpu.deploy.dcgm-exporter
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
              {{- end }}
      {{- end }}
      {{- with $host.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # NVML names each GPU's processes by the node's ids, and their cgroups name their pods.
      hostPID: true
      containers:
        - {{ include "hoplens.container" $pod | indent 10 | trim }}
          securityContext:
            # Only user 0 may read the node's NFS statistics, in /proc/1/mountstats.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $host.runtimeClassName }}
            capabilities: {drop: [ALL], add: [{{ if $host.mig }}SYS_ADMIN{{ end }}]}
            allowPrivilegeEscalation: {{ $host.mig }}
            {{- else }}
            # For devices that no runtime has handed over, MIG's among them.
            privileged: true
            {{- end }}
      volumes:
        {{- include "hoplens.volumes" $pod | nindent 8 }}
        # With propagation, a driver that the operator mounts later appears in /host/run/nvidia/driver.
        - {name: root, hostPath: {path: /}}
        {{- if not $host.runtimeClassName }}
        - {name: devices, hostPath: {path: /dev}}
        {{- end }}
{{- end }}
{{- end }}
