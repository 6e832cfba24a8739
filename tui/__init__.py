"""The dashboard: it draws the client's status and sends its requests."""
