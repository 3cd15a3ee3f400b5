{{- if .Values.discovery.enabled }}
{{- $pod := dict "root" $ "part" "discovery" "port" 9745 "args" (list "collect" "kubernetes") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hoplens.metadata" $pod | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "hoplens.clusterName" $pod }}
rules:
  - {apiGroups: [""], resources: [pods, services, nodes], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "hoplens.clusterName" $pod }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "hoplens.clusterName" $pod }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "hoplens.name" $pod }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hoplens.metadata" $pod | nindent 2 }}
spec:
  # Two would report each event twice. Names stay valid for minutes without one.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "hoplens.selector" $pod | nindent 6 }}
  template:
    metadata:
      {{- include "hoplens.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "hoplens.pod" $pod | nindent 6 }}
      serviceAccountName: {{ include "hoplens.name" $pod }}
      containers:
        - {{ include "hoplens.container" $pod | indent 10 | trim }}
      volumes:
        {{- include "hoplens.volumes" $pod | nindent 8 }}
{{- end }}
