"""compare.py, which also prints each side's peak memory on a GPU. It needs nvidia-ml-py.

    python3 bench/gpu_memory.py --doppio build/tools/caffe --gpu all:train::bf16

PyTorch's figure is the peak of its live tensors alone, without its context, libraries or cached
blocks. Doppio's is all that the driver counts, tuning included.
"""

import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import caffe_cli
import compare
import peers
import pynvml
import torch

time_peer, time_doppio = peers.step_ms, caffe_cli.step_ms


def measure_peer(step: peers.Step, job: peers.Job, **rounds: Any) -> float:
    """The process holds the net twice, as it is and compiled, so half of what rests is left out."""
    milliseconds: float = time_peer(step, job, **rounds)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    step()
    if (peak := torch.cuda.max_memory_allocated()) > resting and rounds["rounds"] > 1:
        print(f"{job}: PyTorch peaks at {(peak - resting // 2) >> 20} MiB", flush=True)
    return milliseconds


def measure_doppio(binary: Path, job: peers.Job, *arguments: Any) -> float:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    peak = before = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    with ThreadPoolExecutor() as pool:
        timed = pool.submit(time_doppio, binary, job, *arguments)
        while wait([timed], 0.05).not_done:
            peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
    print(f"{job}: Doppio peaks at {(peak - before) >> 20} MiB", flush=True)
    return float(timed.result())


# At import, since each peer's process imports this file anew.
peers.step_ms, caffe_cli.step_ms = measure_peer, measure_doppio  # type: ignore[assignment]

if __name__ == "__main__":
    sys.exit(compare.main())
