"""What workers hand to other tools: metrics for Prometheus, and spans over OTLP."""
