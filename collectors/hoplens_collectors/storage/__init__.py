"""Block devices and NFS mounts."""
