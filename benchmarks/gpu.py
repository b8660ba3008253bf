"""Times three networks at batch 1 on a GPU, beside eager PyTorch in the same precision.

    python benchmarks/gpu.py [cuda | opencl | opencl:1 ...]

Inputs and outputs stay on the device, and each run is waited for. Where PyTorch has no CUDA it
runs on the processor, which is a fair peer only for PoCL.
"""

import io
import statistics
import sys
import time
import warnings

import numpy as np
import torch
from harness import print_headings, print_row
from torch import nn

import tensorkiln as tk

TARGET_SPEEDUP = 1.5
ROUNDS, SECONDS_PER_ROUND = 7, 0.2
TOLERANCE = 1e-4


def perceptron():
    layers = [module for _ in range(3) for module in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(1024, 1000)), (1, 1024)


class TransformerBlock(nn.Module):
    def __init__(self, width=768, heads=12):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.project(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.mix(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.feed_forward(x)


def convolutional():
    layers, channels = [], 3
    for width, stride in [(32, 2), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers, *head), (1, 3, 224, 224)


NETWORKS = {
    "MLP": perceptron,
    "transformer block": lambda: (TransformerBlock(), (1, 128, 768)),
    "convolutional": convolutional,
}


def exported(network, x):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    return file.getvalue()


def seconds_per_run(run):
    runs, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_ROUND:
        run()
        runs += 1
    return elapsed / runs


def compare(name, device, peer):
    network, shape = NETWORKS[name]()
    network, x = network.eval(), torch.randn(shape)
    program = tk.compile(exported(network, x), device)
    ours, theirs = {"x": tk.Tensor(x, device=device)}, x.to(peer)
    network.to(peer)

    def run_ours():
        return program.run(ours, device=device)["y"]

    def run_theirs():
        y = network(theirs)
        if peer.type == "cuda":
            torch.cuda.synchronize(peer)
        return y

    with torch.inference_mode():
        expected = run_theirs().cpu().numpy()
        error = np.abs(np.asarray(run_ours()) - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            sys.exit(f"{name}: the results differ by {error:.1e} of the largest")
        rounds = [(seconds_per_run(run_ours), seconds_per_run(run_theirs)) for _ in range(ROUNDS)]
    mine, other = map(statistics.median, zip(*rounds, strict=True))
    verdict = "" if other / mine >= TARGET_SPEEDUP else f", below the aim of {TARGET_SPEEDUP}x"
    print_row([name, f"{mine * 1e6:.0f}", f"{other * 1e6:.0f}", f"{other / mine:.2f}x{verdict}"])


def main(device="cuda"):
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    info = tk.Tensor.zeros((), device=device).device_info
    if device.startswith("cuda"):
        peer = torch.device(info.name)
    else:
        peer = torch.device("cuda" if info.is_gpu and torch.cuda.is_available() else "cpu")
    print(f"{info.name}: {info.model}, {info.driver}; PyTorch {torch.__version__} on {peer}")
    print_headings(["Network", "tensorkiln, µs", "PyTorch, µs", "Speed"])
    for name in NETWORKS:
        compare(name, device, peer)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except tk.Error as error:
        sys.exit(f"error: {error}")
