"""Kubernetes discovery: who has which address, what happens to pods, and their engines' metrics."""
