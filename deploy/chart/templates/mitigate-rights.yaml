{{- $mitigate := .Values.mitigate }}
{{- if and $mitigate.enabled (or $mitigate.cordon $mitigate.isolate.namespaces) }}
{{- $part := dict "root" $ "part" "mitigate" }}
{{- $name := include "hoplens.clusterName" $part }}
{{- $account := dict "kind" "ServiceAccount" "name" (include "hoplens.name" $part) "namespace" .Release.Namespace }}
{{- if $mitigate.cordon }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{{ toJson $account }}]
{{- end }}
{{- range $mitigate.isolate.namespaces }}
{{- $_ := required "mitigate.isolate.namespaces needs mitigate.isolate.label" $mitigate.isolate.label }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{{ toJson $account }}]
{{- end }}
---
# A role cannot name fields. Labels and taints decide where every pod runs, and a pod's image what it runs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, pods]}
  matchConditions:
    - name: from-the-mitigator
      expression: request.userInfo.username == "system:serviceaccount:{{ $account.namespace }}:{{ $account.name }}"
  variables:
    - {name: label, expression: {{ $mitigate.isolate.label | quote | quote }}}
    - {name: isolated, expression: '"isolated-by-hoplens"'}
    - {name: notes, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldNotes, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
  validations:
    - message: hoplens may only cordon and uncordon a node
      expression: >-
        request.resource.resource != "nodes" || (
        variables.labels == variables.oldLabels
        && dyn(object).spec.?taints == dyn(oldObject).spec.?taints
        && dyn(object).spec.?podCIDRs == dyn(oldObject).spec.?podCIDRs
        && dyn(object).spec.?providerID == dyn(oldObject).spec.?providerID)
    - message: hoplens may only isolate a pod and put it back
      expression: >-
        request.resource.resource != "pods" || (
        object.spec == oldObject.spec
        && variables.oldLabels.all(k, k in variables.labels)
        && variables.labels.all(k, k in variables.oldLabels && (
        variables.labels[k] == variables.oldLabels[k]
        || (k == variables.label && variables.isolated in [variables.labels[k], variables.oldLabels[k]]))))
    - message: hoplens may not change owners or finalizers
      expression: >-
        object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    - message: hoplens may only change its own annotations
      expression: >-
        variables.notes.all(k, k.startsWith("hoplens/") || variables.oldNotes[?k] == variables.notes[?k])
        && variables.oldNotes.all(k, k.startsWith("hoplens/") || k in variables.notes)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
