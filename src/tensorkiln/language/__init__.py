"""Language models: from a file of weights to text.

    sources/           a GGUF file, a folder or a name on the hub, opened as a `Decoder`
    checkpoint.py      one form for all their tensors, with the hyperparameters of `config.py`
    architectures.py   each family of models, as a function on `tk.ops` and `modules.py`
    compiler.py        a checkpoint's step, from `tracing.py` or from the compile cache
    decoder.py         that step, compiled
    sequence.py        the tokens that a decoder has been fed, and their KV cache
    vocabulary.py      what the files say about text, which `tokenizer.py` encodes and decodes
    prompts.py         a string or messages as ids, through `chat.py` and its `sandbox.py`
    generation.py      the loop that writes text, with `sampling.py` and `stops.py`
    model.py           `tk.LanguageModel`

The packages of the `llm` extra are imported only once a model is made.
"""
