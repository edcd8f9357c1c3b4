"""Graph and Target to Program."""
