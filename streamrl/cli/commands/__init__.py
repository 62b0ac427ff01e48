"""The commands' arguments. Each command imports what it needs, so that --help and the reports start at once."""
