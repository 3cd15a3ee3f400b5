"""What one tap saw of a request that may have passed a gateway, between the match and gateway stages."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_PROGRESS
from hoplens_schemas.records.flow_fields import NODE

CLOSED = Field("closed", f.TIME, "When its tap reported it")

_SERVER = (
    optional(
        "standing",
        f.LABEL,
        "What the site file or discovery says the server is: gateway, virtual (an address that is "
        "translated), replica, server (one of those) or other",
    ),
    Field("unready", f.BOOL, "Discovery says that the server is starting or has ended"),
    optional("address_map", f.LABEL, "The site's address map that lists the server"),
    NODE,
    Field("service", f.LABEL, "The server's service"),
    Field("service_rank", f.UINT8, "2 if the site file names that service, 1 if discovery does, else 0"),
    optional("replica", f.LABEL, "The server's name, if it proves to be a replica"),
    optional("version", f.LABEL, "Its revision"),
    optional("usual_model", f.LABEL, "The only model that it is known to serve"),
)

LEGS = Record(
    "legs",
    "A request on one connection, with what is known of its two ends.",
    (
        *EXCHANGES.fields,
        CLOSED,
        *_SERVER,
        optional("front", f.LABEL, "The name of the gateway that received it, where that is known"),
        optional("via", f.LABEL, "The name of the gateway that sent it, where that is known"),
        optional("real_client", f.TEXT, "The client's address, as a trusted gateway gave it"),
        optional("client_tenant", f.LABEL, "The client's namespace, or the tenant whose networks hold it"),
        Field("direct", f.BOOL, "Both taps have seen one connection to this server"),
        Field("outcome", f.UINT8, "The place in `outcomes.FAILED` of what this leg shows by itself"),
        Field("outcome_inferred", f.BOOL, "No text showed that"),
        Field("brief", f.BOOL, "It is encrypted, and looks like an error beside the server's other answers"),
    ),
)

OPEN_LEGS = Record(
    "open_legs", "The same for a request that is still open.", (*REQUEST_PROGRESS.fields, *_SERVER)
)

RECORDS = (LEGS, OPEN_LEGS)
