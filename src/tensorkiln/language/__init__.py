"""Language models: from a file of weights to text.

    sources/           a GGUF file, a folder or a name on the hub, opened as a `Decoder`
    architectures.py   each family of models, as a function on `tk.ops`
    sequence.py        the tokens that a decoder has been fed, and their KV cache
    model.py           `tk.LanguageModel`

The packages of the `llm` extra are imported only once a model is made.
"""
