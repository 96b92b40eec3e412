"""Running a teacher in one process. Nothing here needs a scheduler."""
