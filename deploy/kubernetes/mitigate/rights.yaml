apiVersion: v1
kind: ServiceAccount
metadata:
  name: hoplens-mitigate
  namespace: hoplens
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hoplens-mitigate
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hoplens-mitigate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hoplens-mitigate}
subjects:
  - {kind: ServiceAccount, name: hoplens-mitigate, namespace: hoplens}
---
# A role cannot name fields, and a node's labels and taints decide where every pod runs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hoplens-mitigate
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: from-the-mitigator
      expression: request.userInfo.username == "system:serviceaccount:hoplens:hoplens-mitigate"
  variables:
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
    - {name: old, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - message: hoplens may only cordon and uncordon
      expression: >-
        object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.spec.?taints == oldObject.spec.?taints
        && object.spec.?podCIDRs == oldObject.spec.?podCIDRs
        && object.spec.?providerID == oldObject.spec.?providerID
    - message: hoplens may only change its own annotations
      expression: >-
        variables.new.all(k, k.startsWith("hoplens/") || variables.old[?k] == variables.new[?k])
        && variables.old.all(k, k.startsWith("hoplens/") || k in variables.new)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hoplens-mitigate
spec:
  policyName: hoplens-mitigate
  validationActions: [Deny]
