"""What the telemetry sources share: rows, counters, kernel files, Prometheus text and HTTP."""
