"""Everything that patches the internals of torch and Triton, so that GPU code runs on a CPU.

The patches hold for the rest of the process and do not go together, so each test file runs in a process of its own.
"""

import collections
import os
import sys
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from open_rl.model import rows
from open_rl.model.kernels.flex_attention import FlexLayout
from tests.pretend_graphs import Recorder

aten = torch.ops.aten
H100_SHARED_BYTES = 227 * 1024


# ----- Inductor's Triton path, with an H100's choices -----


def _forget_the_cpu(function):
    """Makes the function's tests for the device type "cpu" come out false."""
    function = getattr(function, "__wrapped__", function)
    constants = function.__code__.co_consts
    assert "cpu" in constants, f"torch's {function.__name__} has changed"
    function.__code__ = function.__code__.replace(co_consts=tuple("" if each == "cpu" else each for each in constants))


def _lower_to_triton():
    """Returns the class that launches Inductor's kernels, and the GPU that they are made for."""
    import triton
    from triton.backends.compiler import GPUTarget

    h100 = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_target=lambda: h100, get_current_device=int, get_current_stream=lambda _: 0)
    triton.runtime.driver.set_active(driver)
    torch.utils._triton.has_triton = lambda: True
    torch.cuda.get_device_capability = lambda *_: (9, 0)

    from torch._inductor import choices, config, lowering, scheduler  # noqa: F401
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from torch.nn.attention import flex_attention

    config.cpu_backend = "triton"
    config.compile_threads = 1
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    scheduler.has_triton = scheduler._is_gpu_triton_backend = lambda *_: True
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    heuristics = choices.InductorChoices.get_config_heuristics
    choices.InductorChoices.get_config_heuristics = lambda self, device_type=None: heuristics(self, "cuda")
    _forget_the_cpu(sys.modules["torch._inductor.kernel.flex.flex_attention"].flex_attention)
    _forget_the_cpu(flex_attention._apply_kernel_options)
    flex_attention._validate_device = lambda query, key, value: None
    rows.build_layout = FlexLayout
    return triton_heuristics.CachingAutotuner, h100


def interpret_triton():
    """Inductor's Triton kernels run in Triton's interpreter. Returns a count of the launches by kernel name."""
    assert os.environ.get("TRITON_INTERPRET") == "1", "Triton reads this as it is imported; see the Makefile"
    launcher, _ = _lower_to_triton()
    from torch._inductor.choices import InductorChoices
    from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
    from torch._inductor.template_heuristics.triton import FlexBwDConfig, FlexConfig

    _teach_the_interpreter()
    launches, run = collections.Counter(), launcher.run

    def run_in_few_programs(self, *arguments, **options):
        """The interpreter's time goes with the number of programs, and not with their size."""
        launches[self.fn.__name__] += 1
        blocks = self.configs[0].kwargs
        if "XBLOCK" in blocks and "YBLOCK" not in blocks and "RSPLIT_SIZE" not in blocks:
            reduced = self.size_hints.get("r0_", 1)
            blocks["XBLOCK"] = max(1, min(self.size_hints["x"], 2**18 // reduced))
            if "R0_BLOCK" in blocks:
                blocks["R0_BLOCK"] = min(reduced, 2**18)
        return run(self, *arguments, **options)

    launcher.run = run_in_few_programs
    # A kernel leaves out its bounds checks if its size is a multiple of this largest block.
    TRITON_MAX_BLOCK.update(X=2**18, R0_=2**18)
    # An H100's own tiles, down to 16 x 16, would take minutes here. `compile_triton_for_h100` keeps those.
    InductorChoices.get_flex_attention_fwd_configs = lambda *_: [FlexConfig(128, 128, 1, 4)]
    InductorChoices.get_flex_attention_bwd_configs = lambda *_: [FlexBwDConfig(128, 128, 128, 128, 1, 4)]
    return launches


def _teach_the_interpreter():
    """It holds bfloat16 as integers and would multiply those, rounds towards zero, and lacks CUDA's maths library."""
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers
    from triton.runtime import interpreter

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def convert(self, handle, dtype, *_):
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(handle), dtype)
        rounded = torch.tensor(widened(handle).data).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def elementwise(function):
        def apply(x, *others):
            numbers = function(x.handle.data, *(other.handle.data for other in others))
            return tl.tensor(interpreter.TensorHandle(numbers, x.handle.dtype), x.type)

        return apply

    # These checks take a third of its time, and Inductor turns them off on a GPU too.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot
    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    functions = {"exp": np.exp, "tanh": np.tanh, "hypot": np.hypot, "rsqrt": lambda x: 1 / np.sqrt(x)}
    for name, function in functions.items():
        setattr(triton_helpers.libdevice, name, elementwise(function))


def compile_triton_for_h100():
    """Inductor's Triton kernels are compiled to sm_90 and not run. Returns their shared memory in bytes, by name."""
    launcher, h100 = _lower_to_triton()
    import triton
    from torch._inductor.select_algorithm import extern_kernels

    shared_bytes = {}

    def compile_only(self, *_, **__):
        tuning, meta = self.configs[0], self.triton_meta
        constants = {**meta["constants"], **tuning.kwargs}
        source = triton.compiler.ASTSource(self.fn, meta["signature"], constants, meta["configs"][0])
        options = {"num_warps": tuning.num_warps, "num_stages": tuning.num_stages}
        binary = triton.compile(source, target=h100, options=options)
        shared_bytes[f"{self.fn.__name__} {len(shared_bytes)}"] = binary.metadata.shared

    launcher.precompile = compile_only
    launcher.run = extern_kernels.mm = lambda *_, **__: None
    return shared_bytes


# ----- What Dynamo compiles, and a process group of any size -----


def compiled_graphs():
    """Returns how many graphs Dynamo has compiled in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def join_fake_group(size):
    """Makes this process rank 0 of `size`. Collectives return at once, and move no data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=size, store=FakeStore())


# ----- A device that is not the CPU -----


class PretendTensor(torch.Tensor):
    """Lies on the pretend device, and keeps its numbers in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        geometry = numbers.shape, numbers.stride(), numbers.storage_offset()
        with torch.inference_mode(False):  # Or it could not be a view of a parameter.
            self = torch.Tensor._make_wrapper_subclass(cls, *geometry, dtype=numbers.dtype, device="pretend:0")
        self.numbers = numbers
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"PretendTensor({self.numbers})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError(f"{operation} ran outside `with PretendDevice()`")


def _autocast_linear_layers():
    """They are all that our models leave to autocast."""

    def linear(*tensors):
        with torch.autocast("pretend", enabled=False):
            return torch.nn.functional.linear(*tree_map_only(torch.Tensor, torch.Tensor.bfloat16, tensors))

    torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.pretend.libraries = others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    own.impl("linear", linear, "AutocastPrivateUse1")


class PretendDevice(TorchDispatchMode):
    """Within it, `pretend:0` computes on the CPU, refuses what CUDA would, and counts the host's waits in `syncs`."""

    _INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
    _SIZED_BY_DATA = (aten._local_scalar_dense, aten._unique2, aten.nonzero, aten.bincount, aten.equal)

    def __init__(self):
        super().__init__()
        if not hasattr(torch, "pretend"):
            from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

            torch._C._set_only_lift_cpu_tensors(True)
            _setup_privateuseone_for_python_backend("pretend")
            _autocast_linear_layers()
        self.device = torch.device("pretend", 0)
        self.syncs = 0
        self.launches = 0
        """Kernels and copies, but for those in a graph."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        wrappers = {id(each.numbers): each for each in tensors if isinstance(each, PretendTensor)}
        target = kwargs.get("device")
        stays = bool(wrappers) if target is None else target.type == "pretend"
        if not wrappers and not stays:
            return operation(*args, **kwargs)
        self._check(operation, args, kwargs, tensors, is_transfer=bool(tensors) and stays != bool(wrappers))
        self.launches += not (operation.is_view or Recorder.is_replaying)
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(PretendTensor, lambda each: each.numbers, (args, kwargs))
        if operation.overloadpacket is torch.ops.aten.histc:  # Only a GPU's takes integers.
            result = operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        else:
            result = operation(*args, **kwargs)

        def wrap(numbers):
            is_in_place = operation._schema.is_mutable and id(numbers) in wrappers
            return wrappers[id(numbers)] if is_in_place else PretendTensor(numbers)

        return tree_map_only(torch.Tensor, wrap, result) if stays else result

    def _check(self, operation, args, kwargs, tensors, is_transfer):
        kind = operation.overloadpacket
        if "for_cpu" in str(kind) or "mkldnn" in str(kind):
            raise RuntimeError(f"{kind} has no GPU kernel")
        indices = [each for each in args[1] if each is not None] if kind in self._INDEXING else []
        # As on CUDA, scalars may stay on the host, and so may the indices into a tensor that is on the device.
        allowed = {id(each) for each in indices} if indices and isinstance(args[0], PretendTensor) else set()
        on_host = [each for each in tensors if not isinstance(each, PretendTensor) and each.dim()]
        if any(id(each) not in allowed for each in on_host) and not is_transfer and kind is not aten.copy_:
            raise RuntimeError(f"{kind} expected all tensors on one device")
        is_queued = kwargs.get("non_blocking") or (kind is aten.copy_ and any(args[2:]))
        waits_for_a_copy = (is_transfer or bool(on_host)) and not is_queued
        if waits_for_a_copy or kind in self._SIZED_BY_DATA or any(each.dtype == torch.bool for each in indices):
            self.syncs += 1
