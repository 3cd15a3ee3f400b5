"""Whether a flow's requests are inference, storage, or of no interest."""

from hoplens_collectors.packets.state.engine import Engine, look_up
from hoplens_collectors.packets.state.flow import INFERENCE, OTHER, SERVER, Flow
from hoplens_collectors.packets.state.packet import TCP
from hoplens_schemas.jit import kernel


@kernel
def assign_purpose(engine: Engine, flow: Flow) -> None:
    server = flow.sides[SERVER]
    purpose = look_up(engine.endpoint_rules, server.address, server.port)
    flow.named = purpose != OTHER
    if not flow.named and flow.transport == TCP:
        purpose = engine.default_purpose
    flow.purpose = OTHER if purpose == INFERENCE and not engine.reports_requests else purpose
