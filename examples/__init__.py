"""These are example programs. Each stands alone, so you can copy one and edit it."""
