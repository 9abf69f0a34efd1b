"""The two file formats of an export: a `torch.export` archive, and ONNX."""

import io
from collections.abc import Callable
from typing import Protocol

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torchgrid.errors import InputError
from torchgrid.game import Fields
from torchgrid.trainers.exporting.tracing import BATCH
from torchgrid.validation import import_extra

DESCRIPTION_KEY = "torchgrid"
"""The name under which a file holds its description, as JSON."""

_OPERATOR_CLASS = type(torch.ops.aten.add.Tensor)  # Torch has no public name for it.
_PORTABLE_NAMESPACES = ("aten", "prims")  # Every installation of torch has these operators.
_ONNXRUNTIME_FATAL_ONLY = 4  # a log level

# The converter to ONNX knows shifts of one tensor by another only under their long names.
_ONNX_SYNONYMS = {
    torch.ops.aten.__lshift__.Tensor: torch.ops.aten.bitwise_left_shift.Tensor,
    torch.ops.aten.__rshift__.Tensor: torch.ops.aten.bitwise_right_shift.Tensor,
}


class Format(Protocol):
    """A file format. Making one raises an `InputError` if a package that it needs is missing."""

    def serialise(self, program: ExportedProgram, description: str) -> bytes:
        """Return the contents of the file for a traced policy and its description."""

    def load(self, contents: bytes) -> Callable[[Fields], Fields]:
        """Load what `serialise` returned, as a user would. Return a function that runs it."""


class TorchExportFormat:
    """The `.pt2` archive of `torch.export.save`. The description is one of its extra files."""

    def serialise(self, program: ExportedProgram, description: str) -> bytes:
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the paths and lines of the source files.
            is_operator = isinstance(node.target, _OPERATOR_CLASS)
            if is_operator and node.target.namespace not in _PORTABLE_NAMESPACES:
                raise InputError(
                    f"the network calls the custom operator {node.target}, which another program "
                    "would not have: use torch's own operators"
                )
        # With example inputs, loading adds the tracer's assumptions as assertions. One of those may
        # be that the batch is larger than 1. The inputs' shapes are checked either way.
        program.example_inputs = None
        file = io.BytesIO()
        torch.export.save(program, file, extra_files={DESCRIPTION_KEY: description})
        return file.getvalue()

    def load(self, contents: bytes) -> Callable[[Fields], Fields]:
        module = torch.export.load(io.BytesIO(contents)).module()
        return lambda inputs: module(**inputs)


class OnnxFormat:
    """An ONNX model with its weights in the one file. The description is in its metadata."""

    def __init__(self) -> None:
        import_extra("onnx", extra="onnx")
        import_extra("onnxscript", extra="onnx")
        self._onnxruntime = import_extra("onnxruntime", extra="onnx")

    def serialise(self, program: ExportedProgram, description: str) -> bytes:
        _simplify_for_onnx(program.graph_module)
        _, inputs = program.example_inputs
        onnx_program = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=program.call_spec.out_spec.context,  # the keys of the returned dict
            dynamic_shapes={name: {0: BATCH} for name in inputs},
            verbose=False,
        )
        assert onnx_program is not None
        model = onnx_program.model
        for node in model.graph.all_nodes():
            node.metadata_props.clear()  # They hold the paths and lines of the source files.
        model.metadata_props[DESCRIPTION_KEY] = description
        return onnx_program.model_proto.SerializeToString()

    def load(self, contents: bytes) -> Callable[[Fields], Fields]:
        options = self._onnxruntime.SessionOptions()
        options.log_severity_level = _ONNXRUNTIME_FATAL_ONLY
        options.intra_op_num_threads = 1
        session = self._onnxruntime.InferenceSession(
            contents, options, providers=["CPUExecutionProvider"]
        )
        output_names = [output.name for output in session.get_outputs()]

        def run(inputs: Fields) -> Fields:
            arrays = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
            return dict(zip(output_names, map(torch.from_numpy, arrays), strict=True))

        return run


def _simplify_for_onnx(module: GraphModule) -> None:
    """Replace the operations that the converter to ONNX does not know, or converts wastefully."""
    for node in list(module.graph.nodes):
        node.target = _ONNX_SYNONYMS.get(node.target, node.target)
        if _is_view_that_changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.recompile()


def _is_view_that_changes_nothing(node: Node) -> bool:
    """Recognise the `as_strided` of `fusion.materialize`, which ONNX would compute by a gather."""
    if node.target is not torch.ops.aten.as_strided.default:
        return False
    view = node.meta["val"]  # A fake tensor, whose sizes may be symbolic.
    base = node.all_input_nodes[0].meta["val"]
    view_layout = (*view.shape, *view.stride(), view.storage_offset())
    base_layout = (*base.shape, *base.stride(), base.storage_offset())
    return view.dim() == base.dim() and statically_known_true(sym_eq(view_layout, base_layout))


FORMATS: dict[str, Callable[[], Format]] = {".onnx": OnnxFormat, ".pt2": TorchExportFormat}
"""The formats by the suffix of their files."""
