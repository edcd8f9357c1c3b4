"""A Program as JSON, in which a team can state its own schedule."""
