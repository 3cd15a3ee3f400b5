"""Publishing a collector's reports, to Kafka or to a file."""

from hoplens_collectors.publish.publisher import Publisher, open_publisher

__all__ = ["Publisher", "open_publisher"]
