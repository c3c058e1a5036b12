"""Whole models: converting them, and saving and loading them through transformers."""
