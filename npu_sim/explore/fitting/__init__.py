"""Fits a target's timing constants to measurements."""
