# The whole stack on one machine: `docker compose up`. Ports are published on 127.0.0.1 only.
# Passwords are made at the first start: `docker compose run --rm passwords show` prints them.
name: hoplens

x-hoplens: &hoplens
  build:
    context: .
    dockerfile: deploy/Dockerfile
    target: full
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

services:
  # Set CLICKHOUSE_PASSWORD, READER_PASSWORD or GRAFANA_PASSWORD to choose one yourself.
  passwords:
    image: &clickhouse clickhouse/clickhouse-server:26.8.36.3
    entrypoint: [sh, /compose/passwords.sh]
    network_mode: none
    environment:
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:-}
      READER_PASSWORD: ${READER_PASSWORD:-}
      GRAFANA_PASSWORD: ${GRAFANA_PASSWORD:-}
    volumes:
      - ./deploy/compose:/compose:ro
      - hoplens-password:/passwords/hoplens
      - reader-password:/passwords/reader
      - admin-password:/passwords/admin

  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,CONTROLLER://localhost:9093,COMPOSE://:19092
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,COMPOSE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTROLLER:PLAINTEXT,COMPOSE:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: COMPOSE
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:19092"]
      interval: 15s
      timeout: 15s
      retries: 8

  clickhouse:
    image: *clickhouse
    entrypoint: [sh, /compose/clickhouse.sh, /entrypoint.sh]
    restart: unless-stopped
    ports: ["127.0.0.1:8123:8123"]
    environment:
      CLICKHOUSE_USER: hoplens
    ulimits:
      nofile: 262144
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./deploy/clickhouse/reader.xml:/etc/clickhouse-server/users.d/reader.xml:ro
      - ./deploy/compose:/compose:ro
      - hoplens-password:/passwords/hoplens:ro
      - reader-password:/passwords/reader:ro
    depends_on:
      passwords: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      timeout: 5s
      retries: 24

  grafana:
    image: grafana/grafana:13.2.5
    entrypoint: [sh, /compose/grafana.sh, /run.sh]
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource@4.23.4
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hoplens-overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - grafana:/var/lib/grafana
      - ./deploy/compose:/compose:ro
      - admin-password:/passwords/admin:ro
      - reader-password:/passwords/reader:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/provisioning/alerting:/etc/grafana/provisioning/alerting:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - ./docs/runbook.md:/usr/share/grafana/public/docs/runbook.md:ro
    depends_on:
      clickhouse: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      retries: 18

  worker:
    <<: *hoplens
    command: [worker]
    restart: unless-stopped
    environment:
      HOPLENS_KAFKA: kafka:19092
      HOPLENS_DB: http://clickhouse:8123
      HOPLENS_DB_USERNAME: hoplens
      HOPLENS_DB_PASSWORD_FILE: /passwords/hoplens/password
      HOPLENS_LISTEN: 0.0.0.0:9741
      HOPLENS_CONFIG: /etc/hoplens/site.toml
    volumes:
      # Set SITE_FILE to your own. The default describes what `replay` and `simulate` publish.
      - ${SITE_FILE:-./hoplens/lab/site.toml}:/etc/hoplens/site.toml:ro
      - hoplens-password:/passwords/hoplens:ro
    depends_on:
      kafka: {condition: service_healthy}
      clickhouse: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9741/healthz')"]
      interval: 10s
      timeout: 5s
      retries: 12

  # A dry run: it records in the view `actions` what it would have done. Set POLICY_FILE to your own.
  mitigate:
    <<: *hoplens
    command: [mitigate, --policy, /etc/hoplens/policy.toml, --listen, "9744"]
    restart: unless-stopped
    environment:
      HOPLENS_KAFKA: kafka:19092
      HOPLENS_DB: http://clickhouse:8123
      HOPLENS_DB_USERNAME: hoplens
      HOPLENS_DB_PASSWORD_FILE: /passwords/hoplens/password
    volumes:
      - ${POLICY_FILE:-./deploy/mitigate-policy.toml}:/etc/hoplens/policy.toml:ro
      - hoplens-password:/passwords/hoplens:ro
    depends_on:
      worker: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9744/healthz')"]
      interval: 10s
      timeout: 5s
      retries: 12

  # Publishes the recording that ships with hoplens, and exits.
  replay:
    <<: *hoplens
    command: [lab, replay]
    restart: on-failure:3
    environment:
      HOPLENS_KAFKA: kafka:19092
    volumes: ["replay:/var/lib/hoplens"]
    depends_on:
      worker: {condition: service_healthy}

  # Publishes a SIMULATED cluster as if it were live. Its services and nodes are named sim-*.
  simulate:
    <<: *hoplens
    command: [lab, simulate, --listen, "9742"]
    restart: unless-stopped
    environment:
      HOPLENS_KAFKA: kafka:19092
    volumes: ["replay:/var/lib/hoplens"]
    depends_on:
      worker: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9742/healthz')"]
      interval: 10s
      timeout: 5s
      retries: 12

volumes:
  kafka:
  clickhouse:
  grafana:
  replay:
  hoplens-password:
  reader-password:
  admin-password:
