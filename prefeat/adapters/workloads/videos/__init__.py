"""Captioned videos with a read-through cache of a teacher's features."""
