"""An edge detector: grey, blur, Sobel, threshold. One compile serves images of any size."""

import numpy as np

import tensorkiln as tk

LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)


def smoothed(image, axis):
    """By the weights 1, 2, 1. The result is two pixels shorter along the axis."""
    rows = np.moveaxis(image, axis, 0)
    return np.moveaxis(rows[:-2] + 2 * rows[1:-1] + rows[2:], 0, axis) / 4


def edges(pixels, threshold):
    """From `[height, width, 3]` bytes to `[height, width]` bytes. This is plain NumPy too."""
    grey = (pixels * LUMINANCE).sum(-1) / 255
    blurred = smoothed(smoothed(np.pad(grey, 2, "edge"), 0), 1)
    across = smoothed(blurred[:, 2:] - blurred[:, :-2], 0)
    down = smoothed(blurred[2:] - blurred[:-2], 1)
    strength = np.sqrt(across**2 + down**2)
    return np.where(strength > threshold, strength * 255, 0).clip(0, 255).astype(np.uint8)


def disc(height, width):
    rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    is_inside = rows**2 + columns**2 < 0.5
    return np.where(is_inside[..., None], [250, 200, 40], [10, 20, 90]).astype(np.uint8)


def main():
    compiled = tk.jit(edges, free={"pixels": (0, 1)})
    for height, width in (480, 640), (1080, 1920):
        picture = disc(height, width)
        found = compiled(picture, 0.2)
        np.testing.assert_allclose(found.astype(int), edges(picture, 0.2), atol=1)
        print(f"{width} x {height}: {np.count_nonzero(found)} pixels are on an edge")
    print(f"in {len(compiled.program(picture, 0.2).explain().steps)} kernels")


if __name__ == "__main__":
    main()
