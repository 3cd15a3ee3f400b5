"""A rolling deploy to a slower version, from a real API server and real packets to the incident."""
