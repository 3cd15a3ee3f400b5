"""The site file's settings for sessions, workload types and objectives."""

from hoplens_schemas.site.values import Section


class Objectives(Section):
    """What a service promises."""


class Workloads(Section):
    """How sessions are cut and classified."""
