"""Switch ports and queues."""
