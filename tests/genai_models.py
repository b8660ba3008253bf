"""Tiny decoders with random weights, in the form that onnxruntime-genai's builder writes."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx_runtime import MICROSOFT
from transformer_cases import codes, normal

VOCABULARY, HEADS, KV_HEADS, SIZE, CONTEXT = 41, 4, 2, 16, 300
WIDTH = HEADS * SIZE


class Decoder:
    """`kind` is "grouped", "positions" for rotations outside the attention, or "growing"."""

    def __init__(self, layers=2, kind="grouped", dtype=np.float32, head="whole", **attention):
        self.layers, self.kind, self.dtype, self.attention = layers, kind, dtype, attention
        self.nodes, self.constants = [], {}
        self.inputs = [info("input_ids", np.int64, "batch", "tokens")]
        self.inputs += [info("attention_mask", np.int64, "batch", "total")] * (kind != "growing")
        self.inputs += [info("position_ids", np.int64, "batch", "tokens")] * (kind != "grouped")
        self.outputs = [info("logits", dtype, "batch", None, VOCABULARY)]
        self.lengths = self.lengths_from_mask() if kind != "growing" else []
        self.tables = self.rotary_tables(attention.pop("long_after", None))
        x = self.embeddings(head)
        for number in range(layers):
            x = self.node("Add", x, self.linear(self.attend(x, number), f"out{number}", WIDTH))
        self.head(x, head)

    def node(self, op_type, *inputs, outputs=(), **attributes):
        outputs = outputs or [f"{op_type}{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return outputs[0]

    def constant(self, array, name=None):
        array, name = np.asarray(array), name or f"constant{len(self.constants)}"
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def linear(self, x, name, width):
        return self.node("MatMul", x, self.constant(normal(name, WIDTH, width) / WIDTH**0.5))

    def lengths_from_mask(self):
        sums = self.node("ReduceSum", "attention_mask", self.constant([1]), keepdims=0)
        self.total = self.node("Gather", self.node("Shape", "attention_mask"), self.constant(1))
        last = self.node("Sub", sums, self.constant([1]))
        return [self.node("Cast", it, to=TensorProto.INT32) for it in (last, self.total)]

    def rotary_tables(self, long_after):
        def tables(rows, base):
            angles = np.outer(np.arange(rows), base ** -np.linspace(0, 1, SIZE // 2))
            return [self.constant(it(angles)) for it in (np.cos, np.sin)]

        def branch(name, *table):
            copies = [helper.make_node("Identity", [it], [f"{it} {name}"]) for it in tables(*table)]
            outputs = [info(it.output[0], self.dtype, None, SIZE // 2) for it in copies]
            return helper.make_graph(copies, name, [], outputs)

        if not long_after:
            return tables(CONTEXT, 100)
        is_long = self.node("Greater", self.total, self.constant(long_after))
        long, short = branch("long", CONTEXT, 1000), branch("short", long_after, 100)
        self.node("If", is_long, outputs=["cos", "sin"], then_branch=long, else_branch=short)
        return ["cos", "sin"]

    def embeddings(self, head):
        if head != "shared int4":
            return self.node("Gather", self.constant(normal("e", VOCABULARY, WIDTH)), "input_ids")
        self.constant(codes("codes", np.uint8, VOCABULARY, WIDTH // 32, 16), "codes")
        self.constant(normal("scales", VOCABULARY, WIDTH // 32) / 8, "scales")
        rows = self.node("Reshape", "codes", self.constant([VOCABULARY, WIDTH // 2]))
        options = {"domain": MICROSOFT, "bits": 4, "block_size": 32}
        return self.node("GatherBlockQuantized", rows, "input_ids", "scales", **options)

    def attend(self, x, number):
        past = [f"past_key_values.{number}.{it}" for it in ("key", "value")]
        present = [f"present.{number}.{it}" for it in ("key", "value")]
        self.inputs += [info(it, self.dtype, "batch", KV_HEADS, "past", "width") for it in past]
        self.outputs += [info(it, self.dtype, "batch", KV_HEADS, None, None) for it in present]
        options = {"outputs": [f"attention{number}", *present], "kv_num_heads": KV_HEADS}
        if self.kind == "grouped":
            qkv = [self.linear(x, f"qkv{number}", WIDTH + 2 * KV_HEADS * SIZE), "", ""]
            inputs, options["do_rotary"] = [*qkv, *past, *self.lengths, *self.tables], 1
        else:
            widths = {"q": WIDTH, "k": KV_HEADS * SIZE, "v": KV_HEADS * SIZE}
            q, k, v = (self.linear(x, f"{name}{number}", it) for name, it in widths.items())
            q, k = (
                self.node("RotaryEmbedding", it, "position_ids", *self.tables, domain=MICROSOFT)
                for it in (q, k)
            )
            inputs = [q, k, v, *past, *self.lengths]
        if self.kind == "growing":
            return self.node(
                "Attention", q, k, v, "", *past, q_num_heads=HEADS, is_causal=1, **options
            )
        options |= {"domain": MICROSOFT, "num_heads": HEADS, **self.attention}
        return self.node("GroupQueryAttention", *inputs, **options)

    def head(self, x, head):
        if head == "pruned":
            x = self.node("Gather", x, self.constant([-1]), axis=1)
        if head == "shared int4":
            options = {"K": WIDTH, "N": VOCABULARY, "block_size": 32, "domain": MICROSOFT}
            x = self.node("MatMulNBits", x, "codes", "scales", **options)
        else:
            x = self.linear(x, "head", VOCABULARY)
        x = self.node("Add", x, self.constant(normal("bias", VOCABULARY)))
        self.node("Tanh", self.node("Div", x, self.constant(9.0)), outputs=["logits"])

    def model(self):
        constants = list(self.constants.values())
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, constants)
        imports = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, ir_version=11, opset_imports=imports)

    def caches(self):
        """The names of each past and its present."""
        pasts = [it.name for it in self.inputs if it.name.startswith("past")]
        return [(name, name.replace("past_key_values", "present")) for name in pasts]

    def feeds(self, ids, start=0):
        """All but the caches."""
        end = start + len(ids)
        rows = {"input_ids": ids, "attention_mask": [1] * end, "position_ids": range(start, end)}
        return {it.name: np.int64([rows[it.name]]) for it in self.inputs if it.name in rows}

    def save(self, folder, decoder=(), **changes):
        sizes = {"head_size": SIZE, "num_hidden_layers": self.layers}
        sizes |= {"filename": "model.onnx", "num_key_value_heads": KV_HEADS, **dict(decoder)}
        config = {"type": "llama", "context_length": CONTEXT, "decoder": sizes, **changes}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "genai_config.json").write_text(json.dumps({"model": config}))
        (folder / "model.onnx.data").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "model.onnx.data"}
        onnx.save(self.model(), folder / "model.onnx", **options)
        return folder


def info(name, dtype, *shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)
