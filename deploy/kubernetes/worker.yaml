apiVersion: apps/v1
kind: Deployment
metadata:
  name: hoplens-worker
spec:
  replicas: 2
  # Workers of two releases must not share a pipeline. Kafka holds the rows meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: hoplens-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hoplens-worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9741"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: hoplens:0.1.0
          args: [worker, --listen, "0.0.0.0:9741"]
          envFrom:
            - configMapRef: {name: hoplens}
            - secretRef: {name: hoplens-kafka, optional: true}
            - secretRef: {name: hoplens-db, optional: true}
          ports:
            - {name: metrics, containerPort: 9741}
          # /healthz fails while Kafka or ClickHouse is away, which a restart would not mend.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: site, mountPath: /etc/hoplens, readOnly: true}
            - {name: state, mountPath: /var/lib/hoplens}
      volumes:
        - {name: site, configMap: {name: hoplens-site}}
        - {name: state, emptyDir: {}}
