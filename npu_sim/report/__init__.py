"""Results for people and tools: terminal, JSON, HTML and traces."""
