"""Records failures and gateways that `../shared/engines` lacks, with that set's own recorder."""
