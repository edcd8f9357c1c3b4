"""Vela's command streams, decoded to a Program."""
