"""RIFL at a size that fits two CPU cores. docs/rifl.md has the commands."""
