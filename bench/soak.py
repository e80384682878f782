"""The soak test: trains on a new image size at every step, and tracks memory."""

import gc
import random
import resource
import sys
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn
import mlx.optimizers
from tqdm import trange

from bench.results import Result
from mlx_modops import functional as F
from mlx_modops import nn

SIDES = range(24, 200)
_WIDTH, _CLASSES = 16, 5
SAMPLE_COUNT = 5


class Segmenter(nn.Module):
    """An op of each family. No convolution is dense, as cuDNN plans for seconds at each size."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, groups=2, padding_mode="reflect"),
            nn.BatchNorm2d(_WIDTH),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(_WIDTH, _WIDTH, 5, padding=2, groups=_WIDTH),
            nn.GroupNorm(4, _WIDTH),
            nn.GELU(),
            nn.AvgPool2d(2),
            nn.Dropout(0.1),
        )
        self.offsets = nn.Conv2d(_WIDTH, 18, 3, padding=1, groups=2)
        self.deform = nn.DeformConv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.norm = nn.LayerNorm(_WIDTH)

    def forward(self, images: mx.array) -> mx.array:
        maps = self.encoder(images)
        maps = self.deform(maps, self.offsets(maps))
        theta = F.adaptive_avg_pool2d(maps, 1)[:, :6].reshape(-1, 2, 3)
        maps = F.add(maps, F.grid_sample(maps, F.affine_grid(theta, maps.shape)))
        tokens = self.norm(maps.flatten(2).swapaxes(1, 2))
        tokens = F.scaled_dot_product_attention(tokens, tokens, tokens)
        logits = tokens.swapaxes(1, 2).reshape(maps.shape)[:, :_CLASSES]
        return F.interpolate(logits, images.shape[2:], mode="bilinear")


def measure_soak(step_count: int, sides: range = SIDES) -> Iterator[Result]:
    """Samples the loss and memory `SAMPLE_COUNT` times. `sides` holds the image sizes."""
    model, optimizer, rng = Segmenter(), mlx.optimizers.Adam(1e-4), random.Random(0)
    compute_gradients = mlx.nn.value_and_grad(model, lambda x, y: F.cross_entropy(model(x), y))
    for step in trange(1, step_count + 1, disable=None):
        images = mx.random.normal((rng.randint(1, 4), _WIDTH, *rng.choices(sides, k=2)))
        loss, gradients = compute_gradients(images, images[:, :_CLASSES].argmax(1))
        optimizer.update(model, gradients)
        mx.eval(loss, model.state, optimizer.state)
        if step % (step_count // SAMPLE_COUNT) == 0:
            del images, gradients
            mx.synchronize()
            gc.collect()
            rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, else KiB
            metrics = {
                "loss": float(loss),
                "memory_mb": mx.get_active_memory() / 1e6,
                "peak_rss_mb": rss * (1 if sys.platform == "darwin" else 1024) / 1e6,
                "python_objects": len(gc.get_objects()),
            }
            yield Result("segmenter", f"step {step}", "float32", "nchw", "training step", metrics)
