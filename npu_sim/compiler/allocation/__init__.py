"""Memory allocation: gives every buffer an address from its live range."""
