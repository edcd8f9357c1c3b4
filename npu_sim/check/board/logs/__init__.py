"""Readers of the logs that other projects' firmware prints."""
