"""Stores as other libraries see them. Each module imports its own framework."""
