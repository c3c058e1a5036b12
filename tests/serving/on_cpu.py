"""A vLLM plug-in for the tests, with which its published wheel, built for CUDA, runs on a CPU.

The scheduler, loader, layers and sampler are vLLM's. Its small Triton kernels run in Triton's
interpreter, and the few C++ operators that the wheel lacks for a CPU are plain torch here.
"""

import os

import torch

VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM looks for a driver of Triton's
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # which saves importing vLLM in each rank
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
}
OPTIONS = {
    "block_size": 32,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"], "compile_sizes": []},
}
_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def store(key, value, keys, values, slots, *_, **__):
    used, size = slots >= 0, keys.shape[2]
    for cache, new in ((keys, key), (values, value)):
        cache[slots[used] // size, :, slots[used] % size] = new[: len(slots)][used]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **more):
    starts, size, window = query_start_loc.tolist(), key_cache.shape[2], more["sliding_window"]
    sharing = query.shape[1] // key_cache.shape[1]
    for i, length in enumerate(seq_lens.tolist()):
        rows, at = slice(*starts[i : i + 2]), torch.arange(length)
        q, blocks = query[rows].float(), more["block_table"][i, at // size].long()
        k, v = (
            cache[blocks, :, at % size].float().repeat_interleave(sharing, 1)
            for cache in (key_cache, value_cache)
        )
        behind = at[length - len(q) :, None] - at
        hidden = (behind < 0) | (behind >= (window if window > 0 else length))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * more["scale"]).masked_fill(
            hidden, -torch.inf
        )
        if (sinks := more["s_aux"]) is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], -1)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v)


def expand(codes, scales, dtype):
    """For vLLM's own emulation of MXFP4."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1])
    return (values * 2.0 ** (scales - 127.0).repeat_interleave(32, 1)).to(dtype)


def register():
    from triton.runtime import interpreter
    from vllm import _cpu_ops
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        """For Triton 3.6 with NumPy 2.4 or later."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def configure(config, original=CpuPlatform.check_and_update_config):
        """Compile as for a GPU, and start workers as the test asks."""
        mode, method = config.compilation_config.mode, os.environ["VLLM_WORKER_MULTIPROC_METHOD"]
        original(config)
        config.compilation_config.mode, os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = mode, method

    def select_forward(runner):
        """As on a GPU, the compiler sees the experts as one operator."""
        ops = torch.ops.vllm
        return ops.moe_forward if runner.shared_experts is None else ops.moe_forward_shared

    def plain_linear(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    _LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
    _LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    interpreter._patch_lang_tensor = patch_tensor
    CpuPlatform.check_and_update_config = staticmethod(configure)
    MoERunner._select_forward = select_forward
    FixFunctionalizationPass.__call__ = lambda *_: None  # which is for the C++ operators
    linear.register_linear_kernel(linear.EmulationMxfp4LinearKernel, CpuPlatform._enum, "mxfp4")
    linear.mxfp4.emulation.dequant_mxfp4 = expand
    utils.dispatch_cpu_unquantized_gemm = plain_linear
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store, attend
    _cpu_ops.cpu_topk_topp_exact = lambda x, k, p: x.copy_(apply_top_k_top_p_pytorch(x, k, p))
    registry._run_in_subprocess = lambda call: call()  # which saves importing vLLM again
