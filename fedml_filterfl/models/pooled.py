"""A convolution, max-pooling and ReLU as one step, whose backward pass skips the zeros.

Pooling passes a gradient to one place in four, and ReLU stops more than half of the rest. PyTorch
multiplies all those zeros, which is half the time of a training step of the small CNN on a CPU.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from fedml_filterfl.data.cache import cache_folder

# Numba's default is beside this file, where its files would outlive an uninstall.
numba.config.CACHE_DIR = numba.config.CACHE_DIR or str(cache_folder() / "numba")  # type: ignore[attr-defined, unused-ignore]

SIDE, LANES = 5, 8


def convolve_and_pool(images: Tensor, convolution: nn.Conv2d) -> Tensor:
    """Return ReLU(2×2 max-pooling(convolution(images))), for 5×5 filters and float32 on a CPU."""
    margin = int(convolution.padding[0])
    padded = F.pad(images, (margin,) * 4) if margin else images
    return _ConvolveAndPool.apply(padded, convolution.weight, convolution.bias)


class _ConvolveAndPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        pooled, places = F.max_pool2d(F.conv2d(images, weight, bias), 2, return_indices=True)
        context.save_for_backward(images, weight, pooled.relu_(), places)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, pooled, places = context.saved_tensors
        for_images, for_weight, for_bias = context.needs_input_grad
        live = torch.ops.aten.threshold_backward(gradient, pooled, 0)
        # With channels last, one row of a filter meets one unbroken run of an image. Both get
        # zeros at the end, so that the last vector of a run stays inside its array.
        pixels, filters = images.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
        run = filters.shape[2] * filters.shape[3]
        flat = F.pad(pixels.reshape(-1), (0, LANES))
        rows = F.pad(filters.flatten(2), (0, -run % LANES)).contiguous()
        to_flat, to_rows = flat.new_zeros(len(flat) * for_images), torch.zeros_like(rows)
        _spread(  # type: ignore[call-arg]
            *(t.permute(0, 2, 3, 1).flatten(1, 2).contiguous().numpy() for t in (live, places)),
            *(t.detach().numpy() for t in (flat, rows, to_flat, to_rows)),
            tuple(pixels.shape[1:]),
            for_images,
            for_weight,
        )
        return (
            to_flat[:-LANES].view(pixels.shape).permute(0, 3, 1, 2) if for_images else None,
            to_rows[..., :run].reshape(filters.shape).permute(0, 3, 1, 2) if for_weight else None,
            live.sum((0, 2, 3)) if for_bias else None,
        )


@intrinsic
def _add_lanes(_: Any, target: Any, at: Any, source: Any, start: Any, factor: Any) -> Any:
    """Add factor · source[start:][:LANES] to target[at:][:LANES], counting through flat memory.

    Numba leaves loops as short as a filter's row unvectorised.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)

        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, values[position])
            first = builder.gep(array.data, [values[position + 1]])
            return builder.bitcast(first, vector.as_pointer())

        factors = vector(None)
        for lane in range(LANES):
            factors = builder.insert_element(factors, values[4], ir.IntType(32)(lane))
        old, added = (builder.load(address(position), align=4) for position in (0, 2))
        product = builder.fmul(factors, added, flags=["contract"])
        builder.store(builder.fadd(old, product, flags=["contract"]), address(0), align=4)

    return numba.void(target, at, source, start, factor), build


@numba.njit(nogil=True, cache=True)
def _spread(
    gradients: np.ndarray,
    places: np.ndarray,
    pixels: np.ndarray,
    filters: np.ndarray,
    to_pixels: np.ndarray,
    to_filters: np.ndarray,
    shape: tuple[int, int, int],
    for_pixels: bool,
    for_filters: bool,
) -> None:
    """Pass each gradient that is not 0 to the window and the filter that won its pool."""
    height, width, channels = shape
    count, _, run = filters.shape
    line, outputs = width * channels, width - SIDE + 1
    corners = np.arange((height - SIDE + 1) * outputs)
    corners = corners // outputs * line + corners % outputs * channels
    live = np.empty((gradients.shape[1] * count + 1, 2), np.int64)
    factors = np.empty(len(live), np.float32)
    for image in range(len(gradients)):
        found = 0
        for pool in range(gradients.shape[1]):  # no branch here: it could not be predicted
            for output in range(count):
                at = np.uint64(found)
                live[at, 0], live[at, 1] = places[image, pool, output], output
                factors[at] = gradients[image, pool, output]
                found += factors[at] != 0
        for entry in range(found):
            window = image * height * line + corners[np.uint64(live[entry, 0])]
            weights, factor = live[entry, 1] * SIDE * run, factors[entry]
            if for_pixels:
                for lane in range(0, run, LANES):
                    for row in range(SIDE):
                        _add_lanes(  # type: ignore[call-arg]
                            to_pixels,
                            window + row * line + lane,
                            filters,
                            weights + row * run + lane,
                            factor,
                        )
            if for_filters:
                for lane in range(0, run, LANES):
                    for row in range(SIDE):
                        _add_lanes(  # type: ignore[call-arg]
                            to_filters,
                            weights + row * run + lane,
                            pixels,
                            window + row * line + lane,
                            factor,
                        )
