"""Pruning old history: planning its steps, archiving them, and deleting. The rules are in sql/prune."""
