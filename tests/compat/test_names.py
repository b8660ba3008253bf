"""The stand-in's names, signatures and defaults, beside ONNX Runtime's."""

import inspect
import pickle
from enum import Enum

import numpy as np
import pytest
from stand_in import RUNTIMES, X, on_both, onnxruntime, session_of, stand_in

import tensorkiln as tk
from tensorkiln.compat.onnxruntime import unsupported
from tensorkiln.compat.onnxruntime.transformers.io_binding_helper import TypeHelper


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_every_name_is_there():
    accidents = {"contextlib", "import_capi_exception", "onnxruntime_validation"}
    imported_later = {"backend", "datasets", "quantization", "tools", "transformers"}
    assert public(onnxruntime) - public(stand_in) - imported_later == accidents
    assert stand_in.__version__.split(".")[:2] == onnxruntime.__version__.split(".")[:2]
    assert stand_in.get_version_string() == stand_in.version == stand_in.__version__
    assert stand_in.get_all_providers() == onnxruntime.get_all_providers()
    assert stand_in.get_device() == onnxruntime.get_device()
    assert stand_in.get_available_providers() == onnxruntime.get_available_providers()[-1:]


def test_the_names_at_the_top_level_are_the_same_objects():
    shared = set(tk.__all__) & public(onnxruntime)
    assert len(shared) == 8
    assert all(getattr(tk, name) is getattr(stand_in, name) for name in shared)


@pytest.mark.parametrize("name", ["InferenceSession", "IOBinding", "OrtValue", "OrtDevice"])
def test_methods_take_the_same_arguments(name):
    def parameters(method):
        return [(it.name, it.default) for it in inspect.signature(method).parameters.values()]

    theirs, ours = (getattr(ort, name) for ort in RUNTIMES)
    assert public(theirs) <= public(ours)
    for method in public(theirs):
        wanted, found = (parameters(getattr(it, method)) for it in (theirs, ours))
        takes_anything = [it for it, _ in found] == ["arguments", "options"]
        if not takes_anything and method != "create_ortvalue_from_shape_and_type":
            assert found == wanted, method
    if name == "InferenceSession":
        assert parameters(ours) == parameters(theirs)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    theirs, ours = (getattr(ort, name)() for ort in RUNTIMES)
    assert public(ours) == public(theirs)
    for option in public(theirs):
        if not callable(default := getattr(theirs, option)):
            assert repr(getattr(ours, option)) == repr(default)


def test_enumerations_have_the_same_members():
    def members(ort, name):
        found = getattr(ort, name).__members__.items()
        return {key: (int(it), repr(it), str(it), f"{it}") for key, it in found}

    names = [it for it in public(onnxruntime) if hasattr(getattr(onnxruntime, it), "__members__")]
    assert len(names) > 10
    for name in set(names) - set(unsupported.__all__):
        assert issubclass(getattr(stand_in, name), Enum)
        assert members(stand_in, name) == members(onnxruntime, name)


@pytest.mark.parametrize("module", ["_pybind_state", "onnxruntime_pybind11_state"])
def test_the_exceptions_are_under_capi(module):
    def exceptions(ort):
        found = vars(getattr(ort.capi, module)).items()
        return {name for name, it in found if isinstance(it, type) and issubclass(it, Exception)}

    assert exceptions(stand_in) == exceptions(onnxruntime)


def test_an_error_keeps_both_classes_when_pickled():
    with pytest.raises(tk.InputError) as caught:
        session_of(stand_in).run(["q"], {"x": X})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert isinstance(copy, stand_in.capi._pybind_state.InvalidArgument)


@pytest.mark.parametrize("name", unsupported.__all__)
def test_what_is_lacking_is_refused(name):
    with pytest.raises(tk.UnsupportedError, match="stands in for ONNX Runtime here, does not"):
        getattr(stand_in, name)("anything")


@on_both
def test_devices_and_allocators_can_be_described(ort):
    for name, expected in ("cpu", (0, 2, 0, 0)), ("cuda", (1, 2, 0x10DE, 0)):
        it = ort.OrtDevice.make(name, 2)
        found = it.device_type(), it.device_id(), it.device_vendor_id(), it.device_mem_type()
        assert found == expected
    native = ort.capi._pybind_state.OrtDevice
    assert native(native.cuda(), native.default_memory(), 3).device_id() == 3
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    info = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    session = session_of(ort)
    (found,) = session.get_input_memory_infos()
    assert (found.name, found.allocator_type, found.mem_type) == (info.name, arena, info.mem_type)
    assert ort.OrtArenaCfg(8, 1, -1, -1).arena_extend_strategy == 1
    assert ort.OrtArenaCfg({"max_mem": 8}).max_mem == 8
    (device,) = session.get_input_epdevices()
    assert device.ep_name == "CPUExecutionProvider"
    assert device.device.type == ort.OrtHardwareDeviceType.CPU


def test_the_type_helper_translates_names():
    session = session_of(stand_in, "(bool[n] x) => (int64[n] y) { y = Cast <to = 7> (x) }")
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": bool, "y": np.int64}
    assert TypeHelper.get_io_onnx_type_map(session) == {"x": 9, "y": 7}
    assert TypeHelper.get_output_type(session, "y") == "tensor(int64)"
    assert TypeHelper.ort_type_to_numpy_type("tensor(double)") is np.float64
    assert TypeHelper.torch_type_to_numpy_type("torch.float16") is np.float16
    with pytest.raises(ValueError, match="no input 'y'"):
        TypeHelper.get_input_type(session, "y")
