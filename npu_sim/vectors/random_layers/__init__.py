"""Seeded layers that are legal for a target, steered by functional coverage."""
