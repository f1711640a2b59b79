"""A small onnxruntime graph as a peer, with its arrays bound in place."""

import numpy as np


def session_of(dev, nodes, inputs, outputs, constants, **attributes):
    """Runs `nodes`, each (op, input names, output names), on as many threads as the device has.

    The next three arguments are NumPy arrays by name. `attributes` go to every node.
    """
    import onnx
    import onnxruntime
    from onnx import helper

    def declare(arrays):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    graph = helper.make_graph(
        [helper.make_node(*node, **attributes) for node in nodes],
        "peer",
        declare(inputs),
        declare(outputs),
        [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = dev._registry.target.cores
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def bound(session, inputs, outputs):
    """A function that fills `outputs`. The caller keeps the arrays alive."""
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


def bound_graph(dev, nodes, inputs, outputs, constants):
    return bound(session_of(dev, nodes, inputs, outputs, constants), inputs, outputs)
