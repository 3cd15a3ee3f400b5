apiVersion: v1
kind: ServiceAccount
metadata:
  name: hoplens-host
---
# The pods on each node fill the `jobs` view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hoplens-host
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hoplens-host
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hoplens-host}
subjects:
  - {kind: ServiceAccount, name: hoplens-host, namespace: hoplens}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hoplens-host
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hoplens-host}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hoplens-host}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9743"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      runtimeClassName: nvidia
      serviceAccountName: hoplens-host
      enableServiceLinks: false
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: host
          image: hoplens-host:0.1.0
          args:
            [collect, host, --root, /host, --kubernetes, "https://kubernetes.default.svc", --listen, "0.0.0.0:9743"]
          env:
            - name: HOPLENS_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: HOPLENS_SPOOL_MB, value: "256"}
          envFrom:
            - configMapRef: {name: hoplens}
            - secretRef: {name: hoplens-kafka, optional: true}
          ports:
            - {name: metrics, containerPort: 9743}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: site, mountPath: /etc/hoplens, readOnly: true}
            - {name: state, mountPath: /var/lib/hoplens}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true}
      volumes:
        - {name: site, configMap: {name: hoplens-site}}
        - {name: state, emptyDir: {sizeLimit: 512Mi}}
        - {name: proc, hostPath: {path: /proc}}
        - {name: sys, hostPath: {path: /sys}}
