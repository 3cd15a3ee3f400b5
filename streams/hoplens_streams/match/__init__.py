"""The match stage: one request from every tap's view of it.

Pairing a gateway's legs is compiled. Each decision changes what the next one sees, so it cannot be done by
column, and a request takes 50 µs even so (`benchmarks.pairing`).
"""
