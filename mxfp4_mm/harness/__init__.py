"""Checking, timing and tuning, as the task's harness does."""
