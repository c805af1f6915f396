"""Recognise errors, read the device, and work out who holds its memory."""
