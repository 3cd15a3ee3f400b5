"""Running the stages over Kafka. docs/recovery.md explains why nothing is lost or doubled."""
