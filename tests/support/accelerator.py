"""An accelerator's path without an accelerator. Both modes here pose as the meta device.

`Counting` lists what a GPU would be asked to do. `Computing` also gives real values: it holds
tensors to CUDA's rules about devices, runs our kernels in Triton's interpreter, and answers for
FlashAttention with plain formulas. `on_accelerator(attend)` runs a function of CPU tensors so.
"""

from collections import Counter
from itertools import pairwise
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from perceive_graph.backends.triton import launches, operators

UPLOAD, READ_BACK = "upload", "read back"
FLASH_FORWARD, FLASH_BACKWARD = "_flash_attention_forward", "_flash_attention_backward"
_OPENED = {  # so that what happens inside our operators counts too
    torch.ops.perceive_graph.triton_attention.default: operators.launch_forward,
    torch.ops.perceive_graph.triton_attention_backward.default: operators.launch_backward,
}
_READS_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}


class Counting(TorchDispatchMode):
    """`done` counts kernels by name, and transfers. Views and allocations are no work."""

    def __init__(self):
        super().__init__()
        self.done = Counter()

    def __enter__(self):
        self._run = launches.run
        self._patch = mock.patch.object(launches, "run", self._launch)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def _launch(self, kernel, grid, arguments, options, device):
        assert all(tensor.is_meta for tensor in _tensors(arguments))
        self.done[kernel.__name__] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors, name = _tensors((args, kwargs)), operator.overloadpacket.__name__
        from_device = any(tensor.is_meta for tensor in tensors)
        target = args[0].device if name == "copy_" else kwargs.get("device")
        to_device = from_device if target is None else torch.device(target).type == "meta"
        if not from_device and not to_device and name != "to":
            return operator(*args, **kwargs)
        if operator in _OPENED or _is_composite(operator):
            TorchDispatchMode.__enter__(self)
            try:
                return _OPENED.get(operator, operator.decompose)(*args, **kwargs)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)

        from_host = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        is_indexing = name in ("index", "index_put_", "index_put")
        if not to_device or name in _READS_VALUES:
            self.done[READ_BACK] += 1
        elif is_indexing and any(each.dtype == torch.bool for each in _tensors(args[1])):
            self.done[READ_BACK] += 1  # to learn the size of the result
        elif from_host:
            assert name in ("_to_copy", "copy_") or is_indexing, f"{name} across two devices"
            self.done[UPLOAD] += 1
        elif not operator.is_view and "empty" not in name and name != "_unsafe_view":
            self.done[name] += 1
        return self._compute(operator, args, kwargs, to_device)

    def _compute(self, operator, args, kwargs, to_device):
        return operator(*args, **kwargs)


class OnDevice(torch.Tensor):
    """Says that it is on the meta device, and keeps its values on the host."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device="meta", **layout
        )
        made.host = host
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return Computing().__torch_dispatch__(operator, types, args, kwargs)


class Computing(Counting):
    def _launch(self, kernel, grid, arguments, options, device):
        super()._launch(kernel, grid, arguments, options, device)
        self._run(kernel, grid, _on_host(arguments), options, device)

    def _compute(self, operator, args, kwargs, to_device):
        name = operator.overloadpacket.__name__
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "cpu"}
        run = {FLASH_FORWARD: _flash_forward, FLASH_BACKWARD: _flash_backward}.get(name, operator)
        result = run(*_on_host(args), **_on_host(kwargs))
        if "empty" in name and result.is_floating_point():
            result.fill_(torch.nan)  # so that a place which nothing writes shows
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, OnDevice, result) if to_device else result


def on_accelerator(attend, mode=None):
    """`attend` as a differentiable function of CPU tensors, which reach it on the device."""
    mode = mode or Computing()

    class Across(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.inputs = [OnDevice(each.detach()).requires_grad_() for each in tensors]
            with mode, torch.enable_grad():
                ctx.out = attend(*ctx.inputs)
            return ctx.out.host.clone()

        @staticmethod
        def backward(ctx, grad):
            with mode:
                return _on_host(torch.autograd.grad(ctx.out, ctx.inputs, OnDevice(grad)))

    return Across.apply


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _on_host(tree):
    return tree_map_only(OnDevice, lambda tensor: tensor.host, tree)


def _is_composite(operator):
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _pieces(q, k, v, row_offsets, key_offsets, most_rows, most_keys, dropout_p, scale):
    """Where each piece lies, once the call meets what torch's flash_api.cpp checks or assumes."""
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape
    assert q.shape[-1] == k.shape[-1] in range(8, 257, 8)
    assert q.shape[-2] % k.shape[-2] == 0
    assert dropout_p == 0, "it would draw from the global generator"
    assert scale > 0, "a hidden score is -inf before it is scaled"
    for tensor in q, k, v:
        assert tensor.stride(-1) == 1
        assert all(each % 8 == 0 for each in (*tensor.stride()[:-1], tensor.storage_offset()))
    if row_offsets is None:
        assert key_offsets is None
        assert (q.shape[:2], k.shape[:2]) == ((len(q), most_rows), (len(q), most_keys))
        return [(item, item) for item in range(len(q))]
    assert most_rows > 1, "single rows get a log-sum of another layout"
    sides = []
    for tensor, offsets, most in (q, row_offsets, most_rows), (k, key_offsets, most_keys):
        assert (tensor.ndim, offsets.dtype, offsets.stride()) == (3, torch.int32, (1,))
        assert (offsets[0], offsets[-1]) == (0, len(tensor)), "other tokens would stay unwritten"
        assert 0 < offsets.diff().min() <= offsets.diff().max() <= most
        sides.append([slice(*ends) for ends in pairwise(offsets.tolist())])
    return list(zip(*sides, strict=True))


def _head_first(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], 1).transpose(0, 1)


def _scores(q, k, is_causal, scale):
    scores = q @ k.mT * scale
    _, rows, keys = scores.shape
    if is_causal:  # aligned at the bottom right
        scores = scores.where(torch.ones(rows, keys, dtype=bool).tril(keys - rows), -torch.inf)
    return scores


def _flash_forward(q, k, v, *rest, scale):
    *lengths, is_causal, wants_debug_mask = rest
    assert not wants_debug_mask
    out, heads, log_sums = torch.empty_like(q), q.shape[-2], []
    for rows, keys in _pieces(q, k, v, *lengths, scale):
        its_q, its_k, its_v = (_head_first(each, heads) for each in (q[rows], k[keys], v[keys]))
        scores = _scores(its_q, its_k, is_causal, scale)
        out[rows] = (scores.softmax(2) @ its_v).transpose(0, 1)
        log_sums.append(scores.logsumexp(2))
    log_sum = torch.stack(log_sums) if q.ndim == 4 else torch.cat(log_sums, 1)
    generator = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, log_sum, *generator, q.new_empty(0)


def _flash_backward(d_out, q, k, v, out, log_sum, *rest, scale):
    """As the real one does, it trusts the output and the log-sum that it is given."""
    *lengths, is_causal, state, unused = rest
    assert (state.shape, unused.shape) == ((2,), ())
    assert (d_out.shape, d_out.dtype) == (out.shape, out.dtype) == (q.shape, q.dtype)
    heads, key_heads = q.shape[-2], k.shape[-2]
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    for rows, keys in _pieces(q, k, v, *lengths, scale):
        its_q, its_k, its_v, its_out, its_d_out = (
            _head_first(each, heads) for each in (q[rows], k[keys], v[keys], out[rows], d_out[rows])
        )
        its_log_sum = log_sum[rows] if q.ndim == 4 else log_sum[:, rows]
        weights = (_scores(its_q, its_k, is_causal, scale) - its_log_sum[..., None]).exp()
        delta = (its_out * its_d_out).sum(2, keepdim=True)
        d_scores = weights * (its_d_out @ its_v.mT - delta) * scale
        d_q[rows] = (d_scores @ its_k).transpose(0, 1)
        for total, by_head in (d_k, d_scores.mT @ its_q), (d_v, weights.mT @ its_d_out):
            total[keys] = by_head.unflatten(0, (key_heads, -1)).sum(1).transpose(0, 1)
    return d_q, d_k, d_v
