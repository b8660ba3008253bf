"""The graph of one step of a model, for any number of tokens and any capacity of the cache."""

from __future__ import annotations

from tensorkiln.errors import ShapeError
from tensorkiln.frontend.tracing import Parameter, Trace, graph_of
from tensorkiln.graph import Graph, Symbol, TensorType
from tensorkiln.language.architectures import architecture_of
from tensorkiln.language.checkpoint import Checkpoint
from tensorkiln.language.modules import Module, Step
from tensorkiln.language.options import LoadOptions, Tensor
from tensorkiln.language.weights import Weights
from tensorkiln.tensor.dtypes import DType

_PARAMETERS = (
    Parameter(TensorType(DType.int64, (Symbol("tokens"),)), name="ids"),
    Parameter(TensorType(DType.int64, ()), name="start"),
)


def step_graph(checkpoint: Checkpoint, options: LoadOptions) -> Graph:
    """From the ids, the first one's position and the caches, to the logits and the new caches."""
    architecture = options.architecture or architecture_of(checkpoint.config)

    def run(ids: Tensor, start: Tensor) -> dict[str, Tensor]:
        step = Step(checkpoint, Weights(checkpoint, options), ids, start)
        logits = architecture(Module(step), ids)
        step.weights.refuse_unread()
        return {"logits": logits, **{f"new cache {n}": it for n, it in enumerate(step.caches)}}

    graph, _ = graph_of(Trace(run, _PARAMETERS, "step"))
    logits = graph.outputs[0].type
    is_vector = logits.rank == 1 and isinstance(logits.shape[0], int)
    if not is_vector or logits.dtype is not DType.float32 or graph.output_names[0] != "logits":
        raise ShapeError(f"an architecture must give the last token's logits, not {logits}")
    return graph
