"""A pytest plugin that gives two simulated accelerators, `sim:0` and `sim:1`. It changes torch for a whole process.

Their tensors are real ones in the host's memory, relabelled through DLPack. Each operator checks the devices as CUDA
does, and then runs its CPU kernel. As on MPS, there is no float64. It shows nothing of memory, of real kernels, or of
code that asks for `cuda` by name.
"""

import contextlib
import ctypes
import importlib
import os
from functools import partial
from unittest.mock import patch

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
DLPACK_CPU, DLPACK_OTHER = 1, 12
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
AUTOCAST_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
#: Operators that may cross devices; whose indices may be on the host; and that only describe memory anew.
COPIES = {"copy_", "_copy_from", "_foreach_copy_"}
INDEXED = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"}
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
#: What autocast runs in half precision, and what in float32. It keeps no cache of weights.
IN_HALF = "linear matmul mm bmm addmm baddbmm conv1d conv2d einsum scaled_dot_product_attention"
IN_FLOAT32 = (
    "softmax.int log_softmax.int layer_norm cross_entropy_loss nll_loss mse_loss exp log pow.Tensor_Scalar rsqrt sum "
    "sum.dim_IntList cdist l1_loss binary_cross_entropy_with_logits"
)
#: torch drops a library's kernels when the library is collected.
LIBRARIES = kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
capsule_pointer.restype, capsule_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
has_float64 = False


class DeviceModule:
    """`torch.sim`."""

    _initialized = True
    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 2)
    manual_seed_all = set_device = synchronize = empty_cache = staticmethod(lambda *_: None)
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    device = staticmethod(lambda *_: contextlib.nullcontext())


def tree_map(function, value):
    """Map over an operator's arguments, which torch's own `tree_map` takes most of a run's time for."""
    if (kind := type(value)) in (tuple, list):
        return kind([tree_map(function, one) for one in value])
    return {key: tree_map(function, one) for key, one in value.items()} if kind is dict else function(value)


def relabelled(tensor, kind, index):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)
    device[0], device[1] = kind, index
    return torch._C._from_dlpack(capsule)


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def on_host(value):
    if isinstance(value, torch.device) and value.type == "sim":
        return torch.device("cpu")
    return relabelled(value, DLPACK_CPU, 0) if is_simulated(value) else value


def on_device(value, index):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not has_float64:
        raise TypeError("float64 on the device, which MPS lacks")
    return relabelled(value, DLPACK_OTHER, index)


def adopt(tensor, values):
    """Give a device's tensor the memory and the shape of one on the host."""
    storage = on_device(values, tensor.device.index).untyped_storage()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, tensor, storage, 0, values.shape, values.stride())
    return tensor


def resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == list(size) else adopt(tensor, on_host(tensor).clone().resize_(size))


def kernel(operator, name):
    outputs = [] if name in COPIES else [one.name for one in operator._schema.arguments if one.is_out]

    def run(*args, **kwargs):
        tree_map((leaves := []).append, (args, kwargs))
        tensors = [one for one in leaves if isinstance(one, torch.Tensor)]
        # A host tensor with no dimensions mixes with any device.
        checked = [one for one in tensors if is_simulated(one) or (one.dim() and name not in INDEXED)]
        devices = {str(one.device) for one in checked + ([args[0]] if name in INDEXED else [])}
        if len(devices) > 1 and name not in COPIES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {sorted(devices)}")
        if any(isinstance(one, torch.Generator) for one in leaves):
            raise RuntimeError(f"{operator}: a CPU generator for a tensor on the device")
        index = (kwargs.get("device") or next(filter(is_simulated, tensors)).device).index or 0
        aliases = {id(one): on_host(one) for one in tensors}
        for output in map(kwargs.get, outputs):
            if isinstance(output, torch.Tensor) and not output.numel():  # An alias could not be resized.
                aliases[id(output)] = torch.empty(0, dtype=output.dtype)
        given = {id(aliases[id(one)]): one for one in tensors}

        def back(result):
            if (own := given.get(id(result))) is None:
                return on_device(result, index)
            return own if own.shape == result.shape else adopt(own, result)

        args, kwargs = tree_map(lambda one: aliases[id(one)] if id(one) in aliases else on_host(one), (args, kwargs))
        result = operator(*args, **kwargs)
        return tree_map(back, tuple(result) if isinstance(result, tuple) else result)

    return run


def casting(operator, dtype):
    def cast(value):
        is_float = is_simulated(value) and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype("sim")) if is_float else value

    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(AUTOCAST_KEY):
            return operator(*tree_map(cast, args), **tree_map(cast, kwargs))

    return run


def operator_of(full_name):
    name, _, overload = full_name.partition(".")
    return getattr(getattr(aten, name), overload or "default"), name


def register_operators():
    has_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for qualified in [*has_cpu_kernel, "aten::copy_", "aten::convolution", "aten::convolution_backward"]:
        space, _, full_name = qualified.partition("::")
        if space == "aten" and not torch._C._dispatch_has_kernel_for_dispatch_key(
            qualified, "CompositeImplicitAutograd"
        ):
            operator, name = operator_of(full_name)
            own = partial(operator.redispatch, CPU_KEY) if name in VIEWS else kernel(operator, name)
            kernels.impl(full_name, resize if name == "resize_" else own, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for dtype, names in ((None, IN_HALF), (torch.float32, IN_FLOAT32)):
        for full_name in names.split():
            kernels.impl(full_name, casting(operator_of(full_name)[0], dtype), "AutocastPrivateUse1")


def patch_libraries():
    """Let the device past each library's closed list of devices, and around the allocator that it lacks."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
    torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = lambda: None
    deepcopy = torch.Tensor.__deepcopy__
    torch.Tensor.__deepcopy__ = lambda one, memo: one.detach().clone() if is_simulated(one) else deepcopy(one, memo)
    # The scaler inverts its scale in float64 on any device but MPS.
    torch.amp.GradScaler.unscale_ = patch(f"{__name__}.has_float64", True)(torch.amp.GradScaler.unscale_)
    torch.Tensor.pin_memory = lambda one, *_: one
    importlib.import_module("transformers.training_args").is_torch_bf16_gpu_available = lambda: True
    importlib.import_module("accelerate.accelerator").is_bf16_available = lambda *_: True
    importlib.import_module("peft.peft_model").infer_device = lambda: "cpu"  # It would ask safetensors for the device.
    importlib.import_module("peft.utils.save_and_load").infer_device = lambda: "cpu"
    state = importlib.import_module("accelerate").PartialState
    initialise = state.__init__

    def heeding_cpu(self, cpu=False, **kwargs):
        initialise(self, cpu, **kwargs)
        self.device = torch.device("cpu") if self._cpu else self.device

    state.__init__ = heeding_cpu
    with contextlib.suppress(ImportError):
        importlib.import_module("kernels._internals.layer.kernelize")._validate_device_type = lambda _: None


_setup_privateuseone_for_python_backend("sim", DeviceModule())
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # As on CUDA, `to` keeps each `Parameter` object.
register_operators()
patch_libraries()
