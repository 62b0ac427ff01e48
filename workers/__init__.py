"""The five workers, one module each, and what they run on."""
