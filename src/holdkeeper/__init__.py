"""A budget ledger on PostgreSQL that closes holds only on evidence."""
