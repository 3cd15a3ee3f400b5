"""Requests and responses in a connection's bytes.

Each protocol has a `step(engine, flow, direction, data, span)`, which reads from the start of the next `span`
bytes and returns how many it took. `data` is the part of them that was captured.
"""
