"""Running the stages over Kafka. docs/live.md has the reasons.

To follow one message, start at `Worker.step` in `loop`. The `router` reads it and has `intake` check it, the
`shuffle` sends its rows to their partitions, `stages` runs the stages on them, and the `sink` stores what
comes out. The `coordinator` sees only its header, and tells the routers when its turn has come.
"""
