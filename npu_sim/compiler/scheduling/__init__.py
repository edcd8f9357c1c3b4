"""Scheduling: searches for the fastest plan, or sequence of stages, that fits the memories.

A stage is the commands of one task or one cascade. All queues are empty at its start and at its end, so the
cycles of a plan are exactly the sum of its stages' cycles.
"""
