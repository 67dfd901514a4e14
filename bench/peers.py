"""Each function prepares one peer for one job and returns a call that runs a single step."""

from __future__ import annotations

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from nets import Net
from torch_net import TorchNet

Step = Callable[[], object]


@dataclass(frozen=True)
class Job:
    name: str
    net: Net
    train: bool
    batch: int
    precision: str
    gpu: bool
    threads: int

    @property
    def prototxt(self) -> str:
        return self.net.prototxt(self.batch, self.train)

    def __str__(self) -> str:
        return f"{self.name}:{'train' if self.train else 'infer'}:{self.batch}:{self.precision}"


def step_ms(step: Step, job: Job, rounds: int = 5, round_s: float = 0.25) -> float:
    """The median round's mean step time."""

    def mean_s(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if job.gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    mean_s(2)
    steps = max(1, int(round_s / mean_s(2)))
    return 1e3 * statistics.median(mean_s(steps) for _ in range(rounds))


def pytorch(job: Job, compiled: bool = False) -> Step:
    """Channels-last, tuned cuDNN, fused SGD; bf16 is autocast for training, whole-model for inference."""
    torch.set_num_threads(job.threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
        job.precision != "fp32"
    )
    device, bf16 = "cuda" if job.gpu else "cpu", job.precision == "bf16"
    dtype = torch.bfloat16 if bf16 and not job.train else torch.float32
    layout = {3: torch.channels_last, 4: torch.channels_last_3d}.get(
        len(job.net.image), torch.contiguous_format
    )
    module = TorchNet(job.prototxt, job.net.image, job.train).to(
        device, dtype, memory_format=layout
    )
    x = torch.empty(job.batch, *job.net.image, device=device, dtype=dtype, memory_format=layout)
    x.uniform_(-1, 1)
    if not job.train:
        forward = torch.compile(module, dynamic=False) if compiled else module
        return torch.no_grad()(lambda: forward(x))

    labels = torch.ones(job.batch, *job.net.labels, dtype=torch.long, device=device)
    solver = torch.optim.SGD(
        module.parameters(), lr=1e-7, momentum=0.9, weight_decay=5e-4, fused=True
    )

    def loss(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bf16, cache_enabled=False):
            result = module(images)
            if not job.net.classifies:
                return torch.nn.functional.mse_loss(result, images)
            return torch.nn.functional.cross_entropy(
                result if job.net.labels else result.flatten(1), labels
            )

    objective = torch.compile(loss, dynamic=False) if compiled else loss

    def step() -> None:
        solver.zero_grad()
        objective(x).backward()
        solver.step()

    return step


def graphed(step: Step) -> Step:
    """The whole step, solver included, replayed as one CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda: (graph.replay(), step)  # the step owns the tensors that the graph uses


def onnx_model(job: Job) -> tuple[bytes, torch.Tensor]:
    x, file = torch.rand(job.batch, *job.net.image), io.BytesIO()
    module = TorchNet(job.prototxt, job.net.image, train=False)
    for index, layer in enumerate(module.layers):
        if isinstance(layer, torch.nn.LocalResponseNorm):
            module.layers[index] = OnnxLrn()
    torch.onnx.export(module, (x,), file, input_names=["data"], dynamo=False)
    return file.getvalue(), x


class OnnxLrn(torch.nn.Module):
    """Exports as ONNX's own LRN operator; PyTorch would spell it out in slower pieces."""

    class Operator(torch.autograd.Function):
        @staticmethod
        def forward(_context: object, x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @staticmethod
        def symbolic(graph, x):  # type: ignore[no-untyped-def]
            return graph.op("LRN", x, size_i=5).setType(x.type())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.Operator.apply(x)


def quantized_for_onnxruntime(model: bytes, x: torch.Tensor) -> bytes:
    from onnxruntime import quantization as q

    batches = iter([{"data": x.numpy()}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    with tempfile.TemporaryDirectory() as folder:
        plain, narrow = Path(folder, "plain.onnx"), Path(folder, "narrow.onnx")
        plain.write_bytes(model)
        q.quantize_static(
            plain, narrow, reader, per_channel=True, activation_type=q.QuantType.QUInt8
        )
        return narrow.read_bytes()


def onnxruntime(job: Job) -> Step:
    import onnxruntime as ort

    model, x = onnx_model(job)
    if job.precision == "int8":
        model = quantized_for_onnxruntime(model, x)
    options = ort.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"data": x.numpy()})


def openvino(job: Job) -> Step:
    import openvino as ov

    model, x = onnx_model(job)
    core = ov.Core()
    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if job.precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": job.threads,
        "ENABLE_HYPER_THREADING": True,
    }
    graph = core.read_model(model)
    if job.precision == "int8":
        import nncf

        with contextlib.redirect_stdout(io.StringIO()):
            graph = nncf.quantize(graph, nncf.Dataset([x.numpy()]), subset_size=1)
    request = core.compile_model(graph, "CPU", config).create_infer_request()
    request.set_input_tensor(ov.Tensor(x.numpy()))
    return request.infer
