"""Every record, the wire format and the site file. Imports no other hoplens package."""
