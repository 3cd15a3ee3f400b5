"""Alarms from all partitions become incidents: one for each fault, from its start to its end."""
