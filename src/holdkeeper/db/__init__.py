"""Connections with deadlines, and the schema."""
