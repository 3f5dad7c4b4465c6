"""The kernel's walls around commands and file tools."""
