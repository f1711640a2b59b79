"""From files to a network. Nothing here names an architecture.

A reader (`safetensors`, `gguf` or `random`) gives the settings and the tensors of a checkpoint
under transformers' names. An architecture's builder asks for them through `Settings` and `Weights`,
and `assemble` checks the whole before it allocates anything.
"""
