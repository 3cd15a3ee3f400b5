# For `promtool test rules`.
rule_files: [../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an incident is one alert while one worker takes over from another, and ends after it
    interval: 1m
    input_series:
      - {series: 'hoplens_incident_open{instance="a",incident="7",scope="cluster",cause="replica_down",replica="llm/a-0"}', values: 1 1 1 stale}
      - {series: 'hoplens_incident_open{instance="b",incident="7",scope="cluster",cause="replica_down",replica="llm/a-0"}', values: _ _ _ _ 1 1 stale}
    alert_rule_test:
      - eval_time: 3m
        alertname: HoplensOpenIncident
        exp_alerts: &down
          - exp_labels: {severity: critical, incident: "7", scope: cluster, cause: replica_down, replica: llm/a-0}
            exp_annotations:
              summary: replica_down on llm/a-0
              description: "For the evidence and the next step: hoplens explain 7"
      - {eval_time: 4m, alertname: HoplensOpenIncident, exp_alerts: *down}
      - {eval_time: 8m, alertname: HoplensOpenIncident, exp_alerts: []}
  - name: a silence holds back its own incident for as long as it lasts
    interval: 1m
    input_series:
      - {series: 'hoplens_incident_open{incident="7",scope="cluster",cause="replica_down",replica="llm/a-0"}', values: 1x4}
      - {series: 'hoplens_incident_silenced{incident="7"}', values: 1 1 0 0 0}
      - {series: 'hoplens_incident_open{incident="8",scope="monitoring",cause="lossy_tap"}', values: 1x4}
      - {series: 'hoplens_incident_silenced{incident="8"}', values: 0 0 1 1 1}
    alert_rule_test:
      - eval_time: 1m
        alertname: HoplensOpenIncident
        exp_alerts:
          - exp_labels: {severity: warning, incident: "8", scope: monitoring, cause: lossy_tap}
            exp_annotations:
              summary: lossy_tap on several parts
              description: "For the evidence and the next step: hoplens explain 8"
      - {eval_time: 2m, alertname: HoplensOpenIncident, exp_alerts: *down}
  - name: a budget alerts once it stays spent
    interval: 1m
    input_series:
      - {series: 'hoplens_budget_left_ratio{gen_ai_request_model="llama",objective="ttft_ms"}', values: 0.1 -0.2x20}
      - {series: 'hoplens_budget_left_ratio{tenant="search",objective="ttft_ms"}', values: 0.01x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: HoplensBudgetSpent, exp_alerts: []}
      - eval_time: 16m
        alertname: HoplensBudgetSpent
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: llama, objective: ttft_ms}
            exp_annotations:
              summary: The budget of ttft_ms for llama is spent
              description: "For the counts: hoplens sql objectives"
  - name: a worker that cannot read the store, and then none at all
    interval: 1m
    input_series:
      - {series: hoplens_incidents_read_timestamp_seconds, values: 0+60x10 600x9 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: HoplensNotReporting, exp_alerts: []}
      - eval_time: 18m
        alertname: HoplensNotReporting
        exp_alerts: &blind
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No worker can tell which incidents are open
              description: "The workers, Kafka or ClickHouse are away, or the workers are not scraped. Run: hoplens doctor"
      - {eval_time: 23m, alertname: HoplensNotReporting, exp_alerts: *blind}
  - name: workers that stay behind, and a mitigator that has stopped itself
    interval: 1m
    input_series:
      - {series: hoplens_worker_watermark_lag_seconds, values: 5 300 5 180x9}
      - {series: hoplens_mitigate_needs_person, values: 0x7 1x3}
    alert_rule_test:
      - {eval_time: 7m, alertname: HoplensBehind, exp_alerts: []}
      - {eval_time: 7m, alertname: HoplensMitigatorNeedsPerson, exp_alerts: []}
      - eval_time: 9m
        alertname: HoplensBehind
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Results are 3m 0s late, and so are incidents", description: "Run: hoplens doctor"}
      - eval_time: 9m
        alertname: HoplensMitigatorNeedsPerson
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The mitigator's breaker has tripped, or an action cannot be undone
              description: 'For its last steps: hoplens sql "SELECT * FROM actions ORDER BY time DESC LIMIT 10"'
