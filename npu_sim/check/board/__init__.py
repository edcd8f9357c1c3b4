"""Serial clients and log importers."""
