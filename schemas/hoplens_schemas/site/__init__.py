"""The site file: what the packets cannot say about a cluster."""

from hoplens_schemas.site.load import load_site
from hoplens_schemas.site.model import Site
from hoplens_schemas.site.values import Endpoint

__all__ = ["Endpoint", "Site", "load_site"]
