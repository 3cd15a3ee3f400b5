"""The packets of an incident or a request, as a pcapng file."""
