# The images that deploy/Dockerfile builds, as REGISTRY/hoplens and REGISTRY/hoplens-host.
image:
  registry: ""
  tag: ""  # Default: the chart's appVersion.
  pullSecrets: []

kafka:
  address: ""  # HOST:PORT[,HOST:PORT]
  secret: hoplens-kafka  # If it exists, its keys become variables such as HOPLENS_KAFKA_PASSWORD.
clickhouse:
  url: ""  # http://HOST:8123 or https://HOST:8443, without a login.
  secret: hoplens-db  # The same for HOPLENS_DB_USERNAME and HOPLENS_DB_PASSWORD. Collectors do not get it.
# A Secret whose files appear in /etc/hoplens-certificates, for variables such as HOPLENS_KAFKA_CA_FILE.
certificates: ""

# The site file, for objectives and for names that win over discovery's. None is needed.
site: ""

metrics:
  # Collectors use their node's network. They listen on its cluster address, or, if false, on loopback.
  onNodeAddress: true
  # Every pod has prometheus.io annotations. Where the Prometheus Operator is installed, there are also a
  # PodMonitor and alert rules. kube-prometheus-stack needs the label `release` with its name on both.
  podMonitor: true
  alertRules: true
  labels: {}

# Spans of requests that have a sampled traceparent.
otlp:
  endpoint: ""  # Such as http://otel-collector:4318. Empty sends none.
  share: 1  # Of those traces.
  secret: hoplens-otlp  # If it exists, for variables such as OTEL_EXPORTER_OTLP_HEADERS.

# Every part also takes args, env, nodeSelector, tolerations and priorityClassName.
worker:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}

discovery:
  enabled: true
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

packets:
  enabled: true
  # Empty: capture on every node. With mirror ports, name them, as in {edge: eth1, cluster: eth2}, and
  # give the nodeSelector of the node that they are cabled to.
  taps: {}
  tolerations:
    - operator: Exists  # Engines and gateways run on tainted nodes.
  resources:
    requests: {cpu: 200m, memory: 1Gi}
    limits: {memory: 4Gi}

host:
  enabled: true
  # Empty: the pod is privileged, and loads NVML from the node once its driver is there. With a runtime
  # class such as nvidia, it is not, but cannot start before the driver.
  runtimeClassName: ""
  # With a runtime class, MIG instances can be seen only with this, which adds CAP_SYS_ADMIN.
  mig: false
  # A node with any of these labels has GPUs.
  gpuNodeLabels:
    - nvidia.com/gpu.present
    - feature.node.kubernetes.io/amd-gpu
    - cloud.google.com/gke-accelerator
    - karpenter.k8s.aws/instance-gpu-count
    - kubernetes.azure.com/accelerator
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 256Mi}

mitigate:
  enabled: false
  secret: hoplens-mitigate  # Webhooks' secrets, and the variables that commands need.
  # Rights for the policy's rules. Without them its account may do nothing.
  cordon: false
  isolate:
    namespaces: []
    label: ""  # The `label` of the isolate rule.
  policy: |
    # Read the view `actions` for some days before you set this to false.
    dry_run = true

    [cordon.bad-node]
    url = "https://kubernetes.default.svc"
    token_file = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    ca_file = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
    causes = ["xid", "gpu_throttling", "link_down", "link_errors", "pcie_bottleneck"]
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}
