"""Read-only answers for operators, shared by the command line and the support page."""
