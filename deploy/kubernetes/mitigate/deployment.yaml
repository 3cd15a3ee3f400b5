apiVersion: apps/v1
kind: Deployment
metadata:
  name: hoplens-mitigate
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hoplens-mitigate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hoplens-mitigate}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9744"}
    spec:
      serviceAccountName: hoplens-mitigate
      enableServiceLinks: false
      # An action under way is finished first: two calls of up to 60 s each.
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mitigate
          image: hoplens:0.1.0
          args: [mitigate, --policy, /etc/hoplens-policy/policy.toml, --listen, "0.0.0.0:9744"]
          envFrom:
            - configMapRef: {name: hoplens}
            - secretRef: {name: hoplens-kafka, optional: true}
            - secretRef: {name: hoplens-db, optional: true}
            # Webhooks' secrets, and the variables that commands need.
            - secretRef: {name: hoplens-mitigate, optional: true}
          ports:
            - {name: metrics, containerPort: 9744}
          # /healthz fails while Kafka or ClickHouse is away, which a restart would not mend.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: site, mountPath: /etc/hoplens, readOnly: true}
            - {name: policy, mountPath: /etc/hoplens-policy, readOnly: true}
            # A command's input and output go through temporary files.
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: site, configMap: {name: hoplens-site}}
        - {name: policy, configMap: {name: hoplens-policy}}
        - {name: scratch, emptyDir: {sizeLimit: 64Mi}}
