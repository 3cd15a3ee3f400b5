"""The site file's settings for host telemetry."""

from hoplens_schemas.site.values import Section


class Telemetry(Section):
    """Where telemetry comes from and how it is joined."""
