"""The memory-efficient attention kernel, which a GPU picks and a CPU lacks.

It refuses the layouts that the real one refuses, and draws its dropout from a seed that it returns.
The arithmetic is NumPy's, whose temporaries ``peak_memory`` does not see.
"""

import numpy as np
import torch
import torch.nn.functional as F

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_efficient_attention.default
BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
_ALIGNMENT = 8
_library = torch.library.Library("aten", "IMPL")


def install(interprets):
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    aten.scaled_dot_product_attention.default.py_impl(composite)(_choose_kernel)
    _library.impl(FORWARD, lambda *a, **k: _forward(interprets, *a, **k), "CPU")
    _library.impl(BACKWARD, lambda *a, **k: _backward(interprets, *a, **k), "CPU")


def _choose_kernel(q, k, v, mask=None, dropout_p=0.0, is_causal=False, **keywords):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    is_dense = all(t.ndim == 4 and t.stride(-1) == 1 and t.shape[-1] % 8 == 0 for t in (q, k, v))
    if not (q.is_cuda and is_dense and q.shape[:2] == k.shape[:2]):
        return aten._scaled_dot_product_attention_math(
            q, k, v, mask, dropout_p, is_causal, **keywords
        )[0]
    if mask is not None:
        length = k.shape[2]
        if not _is_aligned(mask):
            mask = F.pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
        mask = mask.expand(*q.shape[:3], length)
    return FORWARD(q, k, v, mask, True, dropout_p, is_causal, scale=keywords.get("scale"))[0]


def _is_aligned(tensor):
    outer = zip(tensor.shape[:-1], tensor.stride())
    return tensor.stride(-1) == 1 and all(n == 1 or step % _ALIGNMENT == 0 for n, step in outer)


def _results(op, *args):
    """Empty tensors, laid out as the compilers expect."""
    expected = op(*(x.to("meta") if torch.is_tensor(x) else x for x in args))
    return tuple(
        t if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)
        for t in expected
    )


def _array(tensor):
    array = np.empty(tensor.shape, np.float32)
    torch.from_numpy(array).copy_(tensor.detach())
    return array


def _weights(q, k, bias, seed, dropout_p, is_causal, scale):
    """The softmax of the scores, and dropout's factor for each."""
    scores = _array(q) @ _array(k).swapaxes(2, 3) * scale + (0 if bias is None else _array(bias))
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    kept = np.random.default_rng(int(seed)).random(scores.shape) >= dropout_p
    return np.nan_to_num(weights / weights.sum(3, keepdims=True)), kept / (1 - dropout_p)


def _check_layouts(*tensors):
    for tensor in tensors:
        if tensor is not None and not _is_aligned(tensor):
            raise RuntimeError(f"attention cannot take strides {tensor.stride()}")


def _forward(interprets, q, k, v, bias, with_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    _check_layouts(q, k, v, bias)
    out, _, seed, _ = results = _results(FORWARD, q, k, v, bias, with_lse)
    seed.random_() if dropout_p else seed.zero_()
    if interprets:
        scale = scale or q.shape[-1] ** -0.5
        weights, factors = _weights(q, k, bias, seed, dropout_p, is_causal, scale)
        out.copy_(torch.from_numpy(weights * factors @ _array(v)))
    return results


def _backward(interprets, *args, scale=None):
    gradient, q, k, v, bias, _, _, seed, _, dropout_p, _, *is_causal = args
    _check_layouts(q, k, v, bias)
    results = _results(BACKWARD, *args)
    if interprets:
        scale, upstream = scale or q.shape[-1] ** -0.5, _array(gradient)
        weights, factors = _weights(q, k, bias, seed, dropout_p, any(is_causal), scale)
        of_weights = upstream @ _array(v).swapaxes(2, 3) * factors
        of_scores = weights * (of_weights - (weights * of_weights).sum(3, keepdims=True))
        gradients = (
            of_scores @ _array(k) * scale,
            of_scores.swapaxes(2, 3) @ _array(q) * scale,
            (weights * factors).swapaxes(2, 3) @ upstream,
            of_scores,
        )
        for result, array in zip(results, gradients):
            if result is not None:
                result.copy_(torch.from_numpy(array))
    return results
