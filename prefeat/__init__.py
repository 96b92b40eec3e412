"""Run a teacher once, keep what it produced, and train from it."""
