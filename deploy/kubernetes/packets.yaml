apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hoplens-packets
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hoplens-packets}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hoplens-packets}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9742"}
    spec:
      # Label the node that the mirror ports are cabled to.
      nodeSelector: {hoplens/taps: "true"}
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: packets
          image: hoplens:0.1.0
          args: [collect, packets, --tap, edge=eth1, --tap, cluster=eth2, --listen, "0.0.0.0:9742"]
          envFrom:
            - configMapRef: {name: hoplens}
            - secretRef: {name: hoplens-kafka, optional: true}
          ports:
            - {name: metrics, containerPort: 9742}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            # Kubernetes makes an added capability effective for user 0 only. It gets no other.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_RAW]}
          volumeMounts:
            - {name: site, mountPath: /etc/hoplens, readOnly: true}
            - {name: state, mountPath: /var/lib/hoplens}
      volumes:
        - {name: site, configMap: {name: hoplens-site}}
        # On the node, so that the spool and the compiled code outlive the pod.
        - {name: state, hostPath: {path: /var/lib/hoplens-packets, type: DirectoryOrCreate}}
