"""Compares tf32, fp16 and bf16 with fp32 on a GPU, and exits with 1 if one is out of bounds.

    PYTHONPATH=build/python python3 bench/precisions.py step [NET...]
    PYTHONPATH=build/python python3 bench/precisions.py train data/fashion_mnist
    PYTHONPATH=build/python python3 bench/precisions.py cpu data/fashion_mnist

`step` compares one training step of each benchmark net, and needs PyTorch. `train` compares the
accuracy of a net with BatchNorm, as the mean of three seeds. `cpu` does that for bf16 on the CPU,
from one seed.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from nets import NETS, Builder, Net
from numpy.typing import NDArray
from torch_net import TorchNet

import caffe

# The relative errors allowed in the loss, in the gradient's length, and in the gradient.
BOUNDS = {"tf32": (0.005, 0.02, 0.03), "fp16": (0.005, 0.02, 0.03), "bf16": (0.02, 0.05, 0.08)}
# A deep, untrained net with BatchNorm magnifies any rounding. It may err this many times PyTorch.
MARGIN = 1.25
POINTS = 0.5


def new_solver(net: str, precision: str, settings: str) -> caffe.Solver:
    caffe.set_precision(precision)
    Path("net").write_text(net)
    Path("solver").write_text(f"net: 'net' snapshot_after_train: false {settings}")
    return caffe.get_solver("solver")


def loss_and_gradient(net: str, precision: str) -> tuple[float, NDArray[np.float32]]:
    """Of the last of some steps too small to move a weight, in which fp16 finds its scale."""
    rate = 2.0**-40
    solver = new_solver(net, precision, f"lr_policy: 'fixed' base_lr: {rate} random_seed: 1")
    solver.step(8)
    steps = [blob.diff.ravel() for blobs in solver.net.params.values() for blob in blobs]
    return float(solver.net.blobs[solver.net.outputs[0]].data), np.concatenate(steps) / rate


def pytorch_errors(net: Net) -> dict[str, float]:
    """How far PyTorch's gradient is from its own in fp32, with the same kind of weights."""
    text = net.prototxt(net.gpu_batch, train=True)
    module = TorchNet(text, net.image, train=True).to("cuda", memory_format=torch.channels_last)
    for name, values in module.named_parameters():
        if values.dim() > 1:
            torch.nn.init.kaiming_normal_(values)
        elif name.endswith("bias"):
            torch.nn.init.zeros_(values)
    images = torch.empty(net.gpu_batch, *net.image, device="cuda").uniform_(-1, 1)

    def gradient(precision: str) -> torch.Tensor:
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        narrow = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
        with torch.autocast("cuda", narrow, enabled=narrow is not None):
            loss = -module(images).flatten(1).float().log_softmax(1)[:, 1].mean()
        parts = torch.autograd.grad(256 * loss, list(module.parameters()))  # Scaled for fp16.
        return torch.cat([part.flatten() for part in parts])

    truth = gradient("fp32")
    return {name: float((gradient(name) - truth).norm() / truth.norm()) for name in BOUNDS}


def compare_steps(names: list[str]) -> bool:
    caffe.set_deterministic(True)  # No time goes on tuning.
    agrees = True
    for name in names or NETS:
        text = NETS[name].prototxt(NETS[name].gpu_batch, train=True)
        true_loss, truth = loss_and_gradient(text, "fp32")
        peer = pytorch_errors(NETS[name]) if "BatchNorm" in text else {}
        torch.cuda.empty_cache()
        for precision, bounds in BOUNDS.items():
            loss, gradient = loss_and_gradient(text, precision)
            true_length, length, apart = (
                np.sqrt(np.square(x).sum(dtype=np.float64))
                for x in (truth, gradient, gradient - truth)
            )
            errors = abs(loss / true_loss - 1), abs(length / true_length - 1), apart / true_length
            limits = *bounds[:2], MARGIN * peer[precision] if peer else bounds[2]
            agrees &= all(np.less_equal(errors, limits))
            row = "{:14}{}: loss {:.3%}, gradient's length {:.3%}, gradient {:.2%}"
            beside = f" (PyTorch: {peer[precision]:.2%})" if peer else ""
            print(row.format(name, precision, *errors) + beside, flush=True)
    return agrees


def normalized_net(data: Path) -> str:
    b = Builder()
    for phase in "train", "test":
        b.lines.append(
            f"layer {{ type: 'Data' top: ['data', 'label'] include {{ phase: {phase.upper()} }} "
            f"data_param {{ source: '{data}/{phase}_lmdb' batch_size: 100 }} "
            "transform_param { mean_value: 73 scale: 0.011 } }"
        )
    x = "data"
    for channels in 32, 64:
        x = b.relu(b.conv_norm(b.relu(b.conv_norm(x, channels, 3)), channels, 3))
        x = b.pool(b.relu(b.conv_norm(x, 4 * channels, 1)), 2, 2)
    scores = b.dense(b.dropout(x), 10)
    b.add("SoftmaxWithLoss", [scores, "label"])
    b.add("Accuracy", [scores, "label"])
    return "\n".join(b.lines)


def accuracy(net: str, precision: str, seed: int) -> float:
    solver = new_solver(
        net,
        precision,
        f"lr_policy: 'poly' power: 1 base_lr: 0.005 momentum: 0.9 weight_decay: 5e-4 max_iter: 3600 "
        f"random_seed: {seed} test_iter: 100 test_interval: 9999 test_initialization: false",
    )
    solver.step(3600)
    test = solver.test_nets[0]
    name = next(output for output in test.outputs if output.startswith("accuracy"))
    return sum(float(test.forward()[name]) for _ in range(100))


def compare_training(data: Path, on_gpu: bool) -> bool:
    means = {}
    seeds = [1, 2, 3] if on_gpu else [1]
    for precision in "fp32", *(BOUNDS if on_gpu else ["bf16"]):
        scores = [accuracy(normalized_net(data), precision, seed) for seed in seeds]
        means[precision] = np.mean(scores)
        print(f"{precision}: {means[precision]:.2f}%, of {np.round(scores, 2)}", flush=True)
    return all(abs(mean - means["fp32"]) <= POINTS for mean in means.values())


def main() -> None:
    mode, *rest = sys.argv[1:] or [""]
    if not (
        mode == "step" and set(rest) <= set(NETS) or mode in ("train", "cpu") and len(rest) == 1
    ):
        sys.exit(__doc__)
    data = Path(sys.argv[-1]).absolute()
    caffe.init_log(2)
    if mode != "cpu":
        caffe.set_mode_gpu()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        agrees = compare_steps(rest) if mode == "step" else compare_training(data, mode == "train")
    sys.exit(0 if agrees else "A precision is out of its bounds")


if __name__ == "__main__":
    main()
