"""Collectors: they measure and publish, and leave judging to the stages."""
