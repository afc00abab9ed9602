"""Executes recorded steps. It runs in a worker process, and changes that process's settings as it goes."""
