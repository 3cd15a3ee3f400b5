"""Step 1: rows become small summaries that merge, in the partitions where the rows are."""
