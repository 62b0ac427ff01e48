"""Engines that talk to inference servers over HTTP."""
