"""What the sections of a `.kiln` file mean.

INFO, NAME, WGTS and the model keep their form from version to version. The other sections are
read only by the very compiler that wrote them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.container.content import Readable, opened
from tensorkiln.formats.container.cursor import fault
from tensorkiln.formats.container.kiln import layout
from tensorkiln.formats.container.kiln.shared_weights import with_references
from tensorkiln.formats.container.sections import END, name_of
from tensorkiln.formats.documents import Document, decode, encode, require_instances
from tensorkiln.formats.external_weights import Digest
from tensorkiln.formats.readers import errors_at, well_formed
from tensorkiln.graph import TensorType
from tensorkiln.graph.interface import Interface
from tensorkiln.runtime import executable
from tensorkiln.runtime.executable import MachineCode
from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import ALIGNMENT

INFO, NAMES, WEIGHTS = b"INFO", b"NAME", b"WGTS"
STEPS, KERNELS, INTERPRETER = b"STEP", b"CODE", b"POOL"
DEBUG, ONNX, GRAPH = b"DBG\0", b"ONNX", b"GRPH"


class Info(NamedTuple):
    """How the program was made. A cache entry adds its `key`, and its external weights' hashes.

    An entry that `needs` something has no program: it recalls the `Undetermined` of an import.
    """

    version: str
    compiler: str
    backend: str
    precision: str
    seed: int | None
    shapes: dict[str, tuple[int | None, ...]] | None
    triple: str = ""
    cpu: str = ""
    features: tuple[str, ...] = ()
    key: str = ""
    external_files: tuple[Digest, ...] = ()
    needs: tuple[tuple[str, ...], bool] | None = None

    @property
    def target(self) -> Target | None:
        """The processor that the machine code is for, if there is any code."""
        return Target(self.triple, self.cpu, frozenset(self.features)) if self.triple else None


class Signature(NamedTuple):
    """What a compiled graph takes and gives, and what its import guessed, as in a `Template`.

    `copied_back` are the aliases that its runner knows nothing of, and leaves to the driver.
    """

    inputs: Mapping[str, TensorType]
    outputs: tuple[str, ...]
    guessed: bool
    outcomes: Mapping[str, int]
    copied_back: tuple[tuple[str, str], ...] = ()


class StoredVariant(NamedTuple):
    signature: Signature
    code: MachineCode


class Portable(NamedTuple):
    """The model, for any machine: an ONNX file apart from its weights, or a graph."""

    tag: bytes
    document: Document


_RECORDS = (Info, Signature, *executable.RECORDS)


def weights_of(compiled: StoredVariant | None) -> list[Array]:
    """In the order of their numbers in a file."""
    return list(compiled.code.executable.weights.values()) if compiled else []


def write_program(
    file: BinaryIO,
    info: Info,
    interface: Interface,
    compiled: StoredVariant | None,
    portable: Portable | None,
    strip: bool = False,
) -> None:
    documents = {NAMES: encode(interface)}
    if compiled:
        target = compiled.code.target
        features = tuple(sorted(target.features))
        info = info._replace(triple=target.triple, cpu=target.cpu, features=features)
        documents |= _code_documents(compiled, strip)
    if portable:
        documents[portable.tag] = with_references(portable.document, weights_of(compiled))
    layout.write_file(file, {INFO: encode(info, _RECORDS), **documents})


def _code_documents(compiled: StoredVariant, strip: bool) -> dict[bytes, Document]:
    code, whole = compiled.code, compiled.code.executable
    steps = tuple(dataclasses.replace(step, covers=()) for step in whole.steps)
    bare = whole._replace(weights={}, steps=steps)
    documents = {
        STEPS: encode((compiled.signature, bare, tuple(whole.weights)), _RECORDS, strip),
        KERNELS: Document(code.kernels),
        INTERPRETER: Document(code.interpreter),
        WEIGHTS: Document(b"", tuple(whole.weights.values())),
    }
    return documents if strip else documents | {DEBUG: encode([it.covers for it in whole.steps])}


class ProgramFile:
    """Opening one checks every section's checksum.

    With `defer_model`, the model's section is neither read nor checked until `portable` is called.
    """

    def __init__(self, source: Readable, mmap: bool = False, defer_model: bool = False) -> None:
        with opened(source, layout.framing_of, mmap) as file:
            self._content = _aligned(file)
            self.sections = layout.sections_of(self._content)
            self._deferred = (ONNX, GRAPH) if defer_model else ()
            for tag, section in self.sections.items():
                if tag not in self._deferred:
                    layout.check_section(self._content, section)
            self.info: Info = self._decoded(INFO, Info)
            self.interface: Interface = self._decoded(NAMES, Interface)
            with well_formed():
                _check_info(self.info)
                _check_interface(self.interface)

    @property
    def is_onnx(self) -> bool:
        return ONNX in self.sections

    @property
    def has_model(self) -> bool:
        """Only a cache entry may lack one."""
        return ONNX in self.sections or GRAPH in self.sections

    def compiled(self) -> StoredVariant:
        signature, bare, registers = self._decoded(STEPS, tuple)
        steps, target = bare.steps, self.info.target
        assert target is not None
        if DEBUG in self.sections:
            pairs = zip(steps, self._decoded(DEBUG, tuple), strict=True)
            steps = tuple(dataclasses.replace(step, covers=covers) for step, covers in pairs)
        weights = dict(zip(registers, self._weights, strict=True))
        whole = bare._replace(weights=weights, steps=steps)
        kernels, interpreter = (self._document(tag).text for tag in (KERNELS, INTERPRETER))
        return StoredVariant(signature, MachineCode(whole, kernels, interpreter, target))

    def portable(self) -> Portable:
        for tag in ONNX, GRAPH:
            if tag in self.sections:
                if tag in self._deferred:
                    layout.check_section(self._content, self.sections[tag])
                return Portable(tag, layout.read_document(self.sections[tag], self._weights))
        raise fault(self.sections[END].offset, "the file has no model: no ONNX or GRPH section")

    @cached_property
    def _weights(self) -> list[Array]:
        arrays = self._document(WEIGHTS).arrays if WEIGHTS in self.sections else ()
        return list(map(np.asarray, arrays))

    def _document(self, tag: bytes) -> Document:
        if tag not in self.sections:
            raise fault(self.sections[END].offset, f"there is no {name_of(tag)} section")
        return layout.read_document(self.sections[tag])

    def _decoded(self, tag: bytes, kind: type) -> Any:
        document = self._document(tag)
        section = self.sections[tag]
        with errors_at(f"at offset {section.offset}: {section.body.part}"):
            content = decode(document, _RECORDS)
            if not isinstance(content, kind):
                raise FormatError(f"it holds no {kind.__name__}")
        return content


def kernels_in(content: memoryview) -> bytes:
    """A program file's object code, if it has any. No other section is read."""
    if not (section := layout.sections_of(content).get(KERNELS)):
        return b""
    layout.check_section(content, section)
    return layout.read_document(section).text


def _check_info(info: Info) -> None:
    """Its options are checked as a user's are, when they are used."""
    texts = (info.version, info.compiler, info.backend, info.precision, info.triple, info.cpu)
    require_instances(str, *texts, *info.features)


def _check_interface(interface: Interface) -> None:
    for declared in (*interface.inputs, *interface.optional, *interface.outputs):
        require_instances(str, declared.name)
        require_instances(DType | None, declared.dtype)
        require_instances(tuple | None, declared.shape)
        require_instances(int | str | None, *declared.shape or ())


def _aligned(file: memoryview) -> memoryview:
    """Kernels read aligned weights faster. A large file is aligned; other bytes are copied."""
    content = np.frombuffer(file, np.uint8)
    if content.ctypes.data % ALIGNMENT == 0:
        return file
    copy = aligned_bytes(len(content))
    copy[:] = content
    return copy.data
