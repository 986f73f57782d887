"""The Task protocol, and one folder a task."""
