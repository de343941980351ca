"""The read-only support page. It needs the extra `ui`."""
