# Alert rules for Prometheus. Add this file to `rule_files`; the chart makes a PrometheusRule of it.
groups:
  - name: hoplens
    rules:
      # One worker shows the incidents. The look back keeps the alert up while another takes over.
      - alert: HoplensOpenIncident
        expr: >-
          max by (incident, scope, cause, service, gen_ai_request_model, replica, node)
          (max_over_time(hoplens_incident_open{scope="cluster"}[2m]))
          unless on (incident) (last_over_time(hoplens_incident_silenced[2m]) == 1)
        labels: {severity: critical}
        annotations: &incident
          summary: '{{ $labels.cause }} on {{ or $labels.replica $labels.node $labels.gen_ai_request_model $labels.service "several parts" }}'
          description: "For the evidence and the next step: hoplens explain {{ $labels.incident }}"
      # A tap or collector is at fault, or an objective's budget burns.
      - alert: HoplensOpenIncident
        expr: >-
          max by (incident, scope, cause, service, gen_ai_request_model, replica, node)
          (max_over_time(hoplens_incident_open{scope!="cluster"}[2m]))
          unless on (incident) (last_over_time(hoplens_incident_silenced[2m]) == 1)
        labels: {severity: warning}
        annotations: *incident
      - alert: HoplensBudgetSpent
        expr: max by (service, gen_ai_request_model, tenant, objective) (hoplens_budget_left_ratio) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The budget of {{ $labels.objective }} for {{ or $labels.gen_ai_request_model $labels.tenant $labels.service }} is spent"
          description: "For the counts: hoplens sql objectives"
      # No incident can say these two, since the workers open them.
      - alert: HoplensNotReporting
        expr: >-
          time() - max(hoplens_incidents_read_timestamp_seconds) > 60
          or absent(hoplens_incidents_read_timestamp_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker can tell which incidents are open
          description: "The workers, Kafka or ClickHouse are away, or the workers are not scraped. Run: hoplens doctor"
      - alert: HoplensBehind
        expr: max(hoplens_worker_watermark_lag_seconds) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Results are {{ $value | humanizeDuration }} late, and so are incidents"
          description: "Run: hoplens doctor"
      - alert: HoplensMitigatorNeedsPerson
        expr: max(hoplens_mitigate_needs_person) > 0
        labels: {severity: warning}
        annotations:
          summary: The mitigator's breaker has tripped, or an action cannot be undone
          description: 'For its last steps: hoplens sql "SELECT * FROM actions ORDER BY time DESC LIMIT 10"'
