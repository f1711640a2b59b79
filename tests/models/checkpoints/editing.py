"""Changed copies of checkpoints, written by the formats' own libraries."""

import json
import shutil
from pathlib import Path


def edit_gguf(source, target, change):
    """`change(metadata, tensors)` edits plain values, and pairs of an array and a ggml type."""
    import gguf

    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    metadata = {key: field.contents() for key, field in fields.items()}
    before = dict(metadata)
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    change(metadata, tensors)

    writer = gguf.GGUFWriter(target, "")
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        types = (
            fields[key].types if value is before.get(key) else [gguf.GGUFValueType.get_type(value)]
        )
        writer.add_key_value(key, value, *types)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def edit_folder(source, target, change=None, **settings):
    """`change(tensors)` edits the arrays of model.safetensors; `settings` go into config.json."""
    import ml_dtypes  # noqa: F401 (it lets safetensors read bfloat16)
    from safetensors.numpy import load_file, save_file

    target = Path(shutil.copytree(source, target, dirs_exist_ok=True))
    config = target / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if change:
        tensors = load_file(source / "model.safetensors")
        change(tensors)
        save_file(tensors, target / "model.safetensors")
    return target
