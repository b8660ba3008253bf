"""Tree ensembles, trained on a made-up table and exported by the converters that people use."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx_files import Inputs

FEATURES = 40


def table(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The target has products of features, steps and noise; the last ten features are idle."""
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((count, FEATURES), np.float32)
    y = np.sin(x[:, :10] * x[:, 10:20]).sum(1) + (x[:, 20:30] > 0.5).sum(1)
    return x, y + generator.normal(0, 0.3, count)


def rows(count: int) -> Inputs:
    return {"X": table(count, seed=1)[0]}


def boosted(path: Path) -> None:
    """500 trees of 31 leaves."""
    import lightgbm
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = lightgbm.LGBMRegressor(n_estimators=500, verbose=-1).fit(*table(20_000, seed=0))
    types = [("X", FloatTensorType([None, FEATURES]))]
    onnx.save(onnxmltools.convert_lightgbm(model, initial_types=types), path)


def forest(path: Path) -> None:
    """101 fully grown trees of about 1,000 leaves, for three classes."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x, y = table(5_000, seed=0)
    model = RandomForestClassifier(101, random_state=0).fit(x, np.digitize(y, [2, 4]))
    onnx.save(to_onnx(model, x[:1], options={"zipmap": False}), path)
