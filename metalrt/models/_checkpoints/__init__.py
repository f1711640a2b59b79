"""From files to a network.

A container (`safetensors`, `gguf` or `random`) gives a `Config`, and the tensors that `shapes`
lists for it, with that container's habits undone. Nothing is allocated until `assemble` packs them.
"""
