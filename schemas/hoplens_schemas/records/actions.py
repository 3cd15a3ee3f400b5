"""What `hoplens mitigate` did, and what it held back."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record

ACTIONS = Record(
    "actions",
    "One step of an action. The row with an id's highest `step` says where that action stands.",
    (
        Field("time", f.TIME, "When the step was taken, on the mitigator's clock"),
        Field("id", f.HASH, "One rule's action for one incident. The same on every replay"),
        Field("step", f.UINT32, "Counts from 1"),
        Field("policy", f.LABEL, "The policy's name"),
        Field("dry_run", f.BOOL, "Whether the target was left alone"),
        Field("action", f.LABEL, "The rule's kind, such as cordon; or breaker or release"),
        Field("rule", f.LABEL, "The policy's table, such as cordon.bad-gpu"),
        optional("incident_id", f.HASH, "The `id` in `incidents`"),
        optional("cause", f.LABEL, "The incident's cause when the action was decided"),
        optional("service", f.LABEL, "The incident's service"),
        optional("node", f.LABEL, "The node, under the name that the target knows"),
        Field(
            "state",
            f.LABEL,
            "blocked by a guard; started, retrying or undoing; done or kept (in effect); uncertain (maybe in "
            "effect); failed or undo_failed; undone, on_trial, overridden (a person took over) or released "
            "(closed with no undo). The breaker is tripped or reset, and a release is requested",
        ),
        optional("guard", f.LABEL, "The guard that stopped it; trial, if its replica failed one"),
        Field("attempt", f.UINT8, "Tries so far at doing it, or at undoing it"),
        Field("detail", f.TEXT, "Why, or what the target answered"),
        Field("takes_node_out", f.BOOL, "Whether it counts toward the cap on nodes out at once"),
        Field("in_doubt", f.BOOL, "Whether a try that failed may still have taken effect"),
        optional("started", f.TIME, "When it was first tried"),
        optional("checked", f.TIME, "When it was judged whether it helped"),
        optional("helped", f.BOOL, "NULL before the check, and where the check cannot tell"),
        optional("wait_before_ms", f.FLOAT32, "The incident's observed wait when the action started", "ms"),
        optional("wait_after_ms", f.FLOAT32, "The same at the check", "ms"),
        optional("incident", f.TEXT, "The message that it was decided on, as JSON"),
        optional("replica", f.LABEL, "The replica, under the name that the target knows"),
        optional("ejection", f.UINT32, "Counts how often that replica was taken out for this incident"),
    ),
    key=("time", "id", "step"),
)

RECORDS = (ACTIONS,)
