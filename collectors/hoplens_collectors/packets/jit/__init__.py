"""What the per-packet code is written in: structs, tables and checked byte views."""
