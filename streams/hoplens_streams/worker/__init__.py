"""Running the stages over Kafka. Start at `loop.Worker.step`; docs/recovery.md has the reasons."""
