"""Stands in for SGLang's GPU kernels, which it imports on a CPU too but does not call."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return missing
