"""Bridges to other libraries. Each module needs its own library, and none is imported here."""
