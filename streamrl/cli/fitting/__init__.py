"""`streamrl fit` and `streamrl distill`."""
