"""Seeds that depend on what is sampled, and never on who samples it or when."""

from hashlib import blake2b


def digest(*parts: str | int) -> str:
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def derive_seed(*parts: str | int) -> int:
    # Inference servers take a signed 64-bit integer.
    return int(digest(*parts), 16) >> 1
