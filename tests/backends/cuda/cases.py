"""Operands in either layout, their float64 product, and a way to run any one configuration."""

from dataclasses import replace
from typing import NamedTuple

import torch

from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.driver import launcher, load_kernels
from mxfp4_mm.backends.cuda.heuristic import fit_for, is_eligible, mode_of
from mxfp4_mm.format import quantize
from mxfp4_mm.harness.oracle import exact_activations, exact_fp8
from mxfp4_mm.layouts import shuffle_scales, shuffle_weight
from mxfp4_mm.problem import Operation, Problem, Settings, Shape
from mxfp4_mm.target import Target

H100, SETTINGS = Target(torch.device("cuda", 0), "NVIDIA H100", "sm_90", 132), Settings()
# The GPU tests run the kernels of an A100, and of a GPU with less shared memory, on the H100 too.
ARCHS = ("sm_90", "sm_80", "sm_86")
GATES = ((1.702, 7.0, 1.0, True), (1.0, None, 0.0, False))
MODES = ("task", "bf16", "fp8", "mxfp4", "fp16")
GROUPED_MODES = tuple(f"grouped {mode}" for mode in MODES[1:])
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Product(NamedTuple):
    """A short way to write a problem on an H100, apart from its M."""

    n: int
    k: int
    activations: str = "mxfp4"
    shuffled: bool = True
    half: bool = False
    groups: int = 0  # for one matrix
    gate: tuple | None = None
    arch: str = "sm_90"
    sms: int = 132

    @property
    def mode(self) -> str:
        return mode_of(self.problem().operation)

    def problem(self, m: int = 1) -> Problem:
        layout = "shuffled" if self.shuffled else "standard"
        stack = "float16" if self.half else "bfloat16", self.groups > 0, self.gate
        operation = Operation(self.activations, False, self.groups or 1, layout, *stack)
        target = replace(
            H100, arch=self.arch, compute_units=self.sms, is_stand_in=self.arch != "sm_90"
        )
        return Problem(Shape(m, self.n, self.k), target, SETTINGS, operation)


def variants_of(product: Product) -> list[CudaConfig]:
    """Every configuration that any M can get."""
    problem = product.problem()
    variants = fit_for(problem.target, product.mode).variants
    return [config.for_k(product.k) for config in variants if not config.refusal(problem)]


def product_of(mode: str, n: int, k: int, half: bool = False, groups: int = 5, **more) -> Product:
    """In the task's mode, sizes are rounded up to what its layout takes."""
    if mode == "task":
        return Product(n + -n % 16, k + -k % 64, **more)
    half = half or mode.endswith("fp16")
    return Product(n, k, mode.split()[-1], False, half, groups * (mode in GROUPED_MODES), **more)


def choosable(product: Product) -> list[CudaConfig]:
    """The variants that the selection may choose at this K, for some M."""
    small, groups = product._replace(n=product.n if product.groups else 16), max(product.groups, 1)
    return [c for c in variants_of(product) if is_eligible(c, small.problem(c.tile_m * groups))]


def bind_multiply(config: CudaConfig, product: Product):
    """The launches alone, which take addresses. No check of the binary comes before the test's."""
    builds = config.builds(problem := product.problem())
    load_kernels(builds, 0, None)
    return config.bind(problem, [launcher(build, problem.target) for build in builds])


class Case(NamedTuple):
    """The weight is in the standard layout, whichever one the product has."""

    product: Product
    x: torch.Tensor
    codes: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None
    ends: torch.Tensor | None = None

    def weight(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.product.shuffled:
            return shuffle_weight(self.codes), shuffle_scales(self.scales, fill=255)
        return self.codes, self.scales

    def run(self, config: CudaConfig, sources: torch.Tensor | None = None) -> torch.Tensor:
        """A stack with a gate takes the row of x for each of its rows from `sources`."""
        m, n, ends = len(self.x), self.product.n // (2 if self.product.gate else 1), self.ends
        if sources is not None:
            m, ends = len(sources), torch.cat((ends, sources.int()))
        out = self.x.new_full((m, n), torch.nan).cuda()
        given = self.x, *self.weight(), self.bias, out, ends
        operands = [None if each is None else each.cuda() for each in given]
        addresses = [0 if each is None else each.data_ptr() for each in operands]
        tokens = [] if sources is None else [len(self.x)]
        multiply = bind_multiply(config, self.product)
        multiply(torch.cuda.current_stream().cuda_stream, m, *addresses, *tokens)
        return out.to(self.x.device)

    def exact_operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        nibbles = torch.stack((self.codes & 15, self.codes >> 4), dim=-1).flatten(1).long()
        values = self.x.new_tensor(_MAGNITUDES).double()[nibbles % 8] * (1 - nibbles // 8 * 2)
        powers = torch.where(self.scales == 255, torch.nan, torch.exp2(self.scales.double() - 127))
        weights = values * powers.repeat_interleave(32, dim=1)
        if self.product.activations == "fp8":
            return exact_fp8(self.x), weights
        x = self.x if self.product.activations == "fp16" else self.x.bfloat16()
        return exact_activations(x) if self.product.activations == "mxfp4" else x.double(), weights

    def _exact_and_allowed(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Allow one rounding of the result, and the error of the sums."""
        if self.ends is not None:
            return self._of_each_group()
        x, weights = self.exact_operands()
        exact = x @ weights.T + (0 if self.bias is None else self.bias.double())
        # Each instruction cuts the sum so far short: to 24 bits, once for every 16 products, or on
        # the FP8 tensor cores to 14 bits, 16 times before it is promoted.
        is_fp8 = self.product.activations == "fp8"
        summing = 16 * 2.0**-14 if is_fp8 else max(self.product.k / 16, 16) * 2.0**-24
        limits = torch.finfo(self.x.dtype)
        allowed = exact.abs() * limits.eps / 2 + (x.abs() @ weights.abs().T) * summing
        return exact, allowed + limits.eps * limits.tiny

    def _of_each_group(self) -> tuple[torch.Tensor, torch.Tensor]:
        both, start = self.x.new_zeros((2, len(self.x), self.product.n), dtype=torch.float64), 0
        for e, end in enumerate(self.ends.clamp(max=len(self.x)).tolist()):
            if end > start:
                bias = None if self.bias is None else self.bias[e]
                own = Case(self.product, self.x[start:end], self.codes[e], self.scales[e], bias)
                both[:, start:end], start = torch.stack(own._exact_and_allowed()), end
        return both[0], both[1]

    def _gated(self, exact: torch.Tensor, allowed: torch.Tensor):
        """The errors pass through the gate, whose slope is under 1.1, and it rounds once more."""
        alpha, limit, shift, interleaved = self.product.gate
        (gate, up), (of_gate, of_up) = (
            (each[:, ::2], each[:, 1::2]) if interleaved else each.chunk(2, 1)
            for each in (exact, allowed)
        )
        gate, up = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
        left, right, limits = (
            gate / (1 + (-alpha * gate).exp()),
            up + shift,
            torch.finfo(self.x.dtype),
        )
        allowed = 1.1 * of_gate * (right.abs() + of_up) + left.abs() * of_up
        return left * right, allowed + (
            (left * right).abs() + allowed
        ) * 0.51 * limits.eps + limits.eps * limits.tiny

    def assert_right(self, result: torch.Tensor, sources: torch.Tensor | None = None) -> None:
        exact, allowed = (
            self if sources is None else self._replace(x=self.x[sources])
        )._exact_and_allowed()
        if self.product.gate:
            exact, allowed = self._gated(exact, allowed)
        assert (result.dtype, result.shape) == (self.x.dtype, exact.shape)
        errors = (result.double() - exact).abs()
        right = torch.where(
            exact.to(result.dtype).isfinite(), errors <= allowed, ~result.isfinite()
        )
        shares = (errors / allowed)[~right][:3]
        assert right.all(), f"{(~right).nonzero()[:3].tolist()}: {shares} of the limit"


def random_case(product: Product, m: int, seed: int = 0, device: str = "cuda") -> Case:
    """Standard normal values, with a bias in the standard layout, and uneven groups in a stack."""
    generator = torch.Generator(device).manual_seed(seed)
    n, k, dtype = product.n, product.k, torch.float16 if product.half else torch.bfloat16
    stack = (product.groups,) if product.groups else ()
    sizes = (m, k), (*stack, n, k), (*stack, n)
    x, w, bias = (torch.randn(size, generator=generator, device=device) for size in sizes)
    own_bias = None if product.shuffled else (bias * 16).to(dtype)
    weight = (each.view(*stack, n, -1) for each in quantize(w.bfloat16().view(-1, k)))
    ends = torch.randint(m + 1, stack, generator=generator, device=device).int().sort().values
    return Case(product, x.to(dtype), *weight, own_bias, ends if stack else None)
