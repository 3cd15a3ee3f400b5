"""The file runner: captures and telemetry files, through the stages, into the store."""
