"""The site file's settings for Kafka and the workers."""

from hoplens_schemas.site.values import Section


class Worker(Section):
    """How the workers run."""
