"""A converted model exports to ONNX, and ONNX Runtime computes what torch's norms do."""

import copy
import io

import pytest
import torch
from torch import nn

import qcomm
from qcomm import norm
from tests.norm.truth import assert_near, name

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class EachNorm(nn.ModuleList):
    def forward(self, x):
        return tuple(layer(x) for layer in self)


def export(model, x):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False).model_proto


def export_a_program(model, x):
    with qcomm.use_backend("torch"):
        program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    return torch.onnx.export(program, verbose=False).model_proto


def export_by_tracing(model, x):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize(
    ("exporter", "dtype"),
    [
        (export, torch.float32),
        (export, torch.float16),
        (export_a_program, torch.float16),
        (export_by_tracing, torch.float16),
    ],
    ids=lambda value: getattr(value, "__name__", name(value)),
)
def test_export(exporter, dtype):
    model = EachNorm([nn.BatchNorm1d(4), nn.SyncBatchNorm(4), nn.GroupNorm(2, 4), nn.LayerNorm(6)])
    if exporter is not export_by_tracing:  # which cannot export torch's either
        model.append(nn.RMSNorm(6, eps=1e-5))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model[0].running_var.fill_(1e6)  # beyond fp16
    exact = copy.deepcopy(model).double().eval()
    graph = exporter(norm.convert(model, dtype).eval(), torch.randn(2, 4, 6).to(dtype))
    onnx.checker.check_model(graph, full_check=True)
    runtime = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x = (300 * torch.randn(3, 4, 6)).to(dtype)  # its squares are beyond fp16 too
    for out, expected in zip(runtime.run(None, {"x": x.numpy()}), exact(x.double()), strict=True):
        assert out.dtype == x.numpy().dtype
        assert_near(torch.from_numpy(out), expected)
