"""Random operators."""

from functools import partial

from operator_cases import Case, floats, uniform

Drawn = partial(Case, tolerance=None)

CASES = [
    Drawn("RandomUniform<shape=[512,1024]>()"),
    Drawn("RandomUniform<shape=[16]>()"),
    Drawn("RandomNormal<shape=[4,64,64]>()"),
    Drawn("RandomNormal<shape=[256,256], dtype=11>()"),
    Drawn("RandomUniformLike(x)", x=floats("64", "4096")),
    Drawn("RandomNormalLike(x)", x=floats(1, 192, "500")),
    Drawn("Bernoulli(p)", p=uniform(256, 1024)),
    Drawn("Dropout(x, ratio, training)", x=floats(128, 3072), ratio=0.1, training=True),
    Drawn("Multinomial(x)", x=floats(8, 50257)),
    Drawn("Multinomial<sample_size=1000>(x)", x=floats(16, 1000)),
    Drawn("Multinomial(x)", x=floats(4096, 10)),
]
