#!/usr/bin/env python3
"""What an H100 allows: the roofline of each net's convolutions and products, and cuDNN's time for them alone."""

from __future__ import annotations

import argparse
from collections import defaultdict

import peers
import torch
from nets import NETS
from peers import Job
from torch import nn
from torch_net import TorchNet

BYTES_PER_S = 3.0e12
FLOPS = {"bf16": 798e12, "tf32": 399e12}


def products(job: Job) -> list[tuple[nn.Conv2d | nn.Linear, torch.Size, torch.Size]]:
    net, seen = TorchNet(job.prototxt, job.net.image, job.train).eval(), []
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(
                lambda m, x, y: seen.append((m, x[0].shape[1:], y.shape[1:]))
            )
    net(torch.zeros(1, *job.net.image))
    return seen.copy()  # the hooks go on appending


def library_ms(module: nn.Conv2d | nn.Linear, shape: torch.Size, first: bool, job: Job) -> float:
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    layout = torch.channels_last if len(shape) == 3 else torch.contiguous_format
    module.bias = None
    module.to("cuda", dtype, memory_format=torch.channels_last)
    x = torch.randn(job.batch, *shape, device="cuda", dtype=dtype).contiguous(memory_format=layout)
    x.requires_grad_(job.train and not first)
    with torch.no_grad():
        dy = torch.randn_like(module(x))

    def step() -> None:
        with torch.set_grad_enabled(job.train):
            y = module(x)
        if job.train:
            torch.autograd.grad(y, [module.weight] if first else [module.weight, x], dy)

    return peers.step_ms(peers.graphed(step), job, rounds=2, round_s=0.01)


def report(job: Job) -> None:
    library, roofline, timed = defaultdict[str, float](float), defaultdict[str, float](float), {}
    for index, (module, x, y) in enumerate(products(job)):
        name = f"{module}{list(x)}".replace("kernel_size=", "").replace(", bias=False", "")
        passes = (2 if index == 0 else 3) if job.train else 1
        flops = 2 * job.batch * y.numel() * module.weight[0].numel()
        values = job.batch * (x.numel() + y.numel()) + module.weight.numel()
        traffic = values * (2 if job.precision == "bf16" else 4)
        roofline[name] += 1e3 * passes * max(flops / FLOPS[job.precision], traffic / BYTES_PER_S)
        if name not in timed:
            timed[name] = library_ms(module, x, index == 0, job)
        library[name] += timed[name]
    print(
        f"{job!s:32}  roofline {sum(roofline.values()):.3f}  library {sum(library.values()):.3f} ms"
    )
    for name in sorted(library, key=lambda name: roofline[name] - library[name])[:3]:
        print(f"    {roofline[name]:.3f}  {library[name]:.3f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="+", choices=NETS)
    parser.add_argument("--precision", default="bf16", choices=FLOPS)
    parser.add_argument("--infer", action="store_true")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    for name in args.nets:
        report(
            Job(
                name,
                NETS[name],
                not args.infer,
                NETS[name].gpu_batch,
                args.precision,
                gpu=True,
                threads=1,
            )
        )


if __name__ == "__main__":
    main()
