"""Rules for the functions behind some of torch.nn's layers and losses, in terms of the simpler rules."""

import math
from collections.abc import Callable
from typing import Any

from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.elementwise import ELEMENTWISE
from rnnkit.compiler.rules.indexing import INDEXING
from rnnkit.compiler.rules.products import AFFINE, PRODUCTS
from rnnkit.compiler.rules.reductions import REDUCTIONS
from rnnkit.compiler.rules.structure import STRUCTURE, per_channel, windows
from rnnkit.compiler.rules.values import Mask, Traced, count, pointwise, where

_einsum, _linear, _softmax = PRODUCTS["einsum"], AFFINE["linear"], REDUCTIONS["softmax"]


def _split(input: Traced, axis: int, groups: int) -> Traced:
    """Split an axis into `groups` and the rest."""
    shape = *input.shape[:axis], groups, input.shape[input.axis(axis)] // groups, *input.shape[axis + 1 :]
    return input.reshaped(shape, input.unsqueezed(axis).batch)


def _conv1d(
    input: Traced, weight: Traced, bias: Traced | None = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Traced:  # fmt: skip
    step, margin, gap = (each[0] if isinstance(each, tuple) else each for each in (stride, padding, dilation))
    reach = gap * (weight.shape[2] - 1)
    margins = (reach // 2, reach - reach // 2) if margin == "same" else (0, 0) if margin == "valid" else (margin,) * 2
    taps = windows(STRUCTURE["pad"](input, margins), 2, weight.shape[2], step, gap)
    result = _einsum("bgitk,goik->bgot", _split(taps, 1, groups), _split(weight, 0, groups))
    result = result.reshaped((input.shape[0], weight.shape[0], taps.shape[2]), input.batch)
    return result + per_channel(bias, result) if bias else result


def _require_no_dropout(rate: float) -> None:
    if rate:
        raise UnsupportedError("with dropout", "Write the attention with softmax, dropout and matmul")


def _attention_weights(query: Traced, key: Traced, mask: Traced | None, scale: float | None, safe: bool) -> Traced:
    """`mask` is added to the scores. A query that it hides all keys from gets zeros if `safe`, and otherwise NaN."""
    factor = 1 / count(query.shape[-1]).apply("sqrt") if scale is None else scale
    scores = _einsum("...qd,...kd->...qk", query * factor, key)
    if not (mask and safe):
        return _softmax(scores + mask if mask else scores, -1)
    blind = mask.reduced("max", -1).apply("eq", -math.inf)
    return where(blind, 0, _softmax(scores + where(blind, 0, mask), -1))


def _scaled_dot_product_attention(
    query: Traced, key: Traced, value: Traced, attn_mask: Traced | None = None, dropout_p: float = 0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Traced:  # fmt: skip
    _require_no_dropout(dropout_p)
    if is_causal:
        raise UnsupportedError("with is_causal", "Pass a mask")
    mask = where(attn_mask, 0, -math.inf) if isinstance(attn_mask, Mask) else attn_mask
    return _einsum("...qk,...kd->...qd", _attention_weights(query, key, mask, scale, safe=True), value)


def _multi_head_attention(
    query: Traced, key: Traced, value: Traced, size: int, heads: int, in_weight: Traced | None, in_bias: Traced | None,
    bias_k: None, bias_v: None, add_zero_attn: bool, dropout_p: float, out_weight: Traced, out_bias: Traced | None,
    training: bool = True, key_padding_mask: Traced | None = None, need_weights: bool = True,
    average_attn_weights: bool = True, use_separate_proj_weight: bool = False, q_proj_weight: Traced | None = None,
    k_proj_weight: Traced | None = None, v_proj_weight: Traced | None = None, **others: Any,
) -> tuple[Traced, Traced | None]:  # fmt: skip
    _require_no_dropout(dropout_p * training)
    if bias_k or bias_v or add_zero_attn or any(others.values()):
        raise UnsupportedError("with attn_mask, add_bias_kv or add_zero_attn")

    def projected(at: int, input: Traced, own: Traced | None) -> Traced:
        weight, bias = (each and each.narrowed(0, at * size, size) for each in (in_weight, in_bias))
        result = _linear(input.permuted([1, 0, 2]), own if use_separate_proj_weight else weight, bias)
        return _split(result, 2, heads).permuted([0, 2, 1, 3])

    q, k, v = map(projected, range(3), (query, key, value), (q_proj_weight, k_proj_weight, v_proj_weight), strict=True)
    mask = where(key_padding_mask, -math.inf, 0) if isinstance(key_padding_mask, Mask) else key_padding_mask
    mask = mask and mask.unsqueezed(1).unsqueezed(1)
    weights = _attention_weights(q, k, mask, None, safe=not need_weights)
    mixed = _einsum("bhqk,bhkd->bqhd", weights, v)
    output = _linear(mixed.reshaped((*mixed.shape[:2], size), mixed.batch), out_weight, out_bias).permuted([1, 0, 2])
    return output, None if not need_weights else REDUCTIONS["mean"](weights, 1) if average_attn_weights else weights


def _loss(formula: Callable[..., Traced]) -> Callable[..., Traced]:
    def rule(*args: Any, reduction: str = "mean", **kwargs: Any) -> Traced:
        if reduction != "none":
            raise UnsupportedError("over the whole batch", 'Pass reduction="none", and reduce after the loop')
        return formula(*args, **{key: each for key, each in kwargs.items() if each is not None})

    return rule


def _cross_entropy(input: Traced, target: Traced, ignore_index: int = -100, label_smoothing: float = 0) -> Traced:
    if label_smoothing or target.ndim == input.ndim:
        raise UnsupportedError("with soft targets", "Write it with log_softmax")
    ignored = target.apply("eq", ignore_index)
    found = INDEXING["gather"](REDUCTIONS["log_softmax"](input, 1), 1, where(ignored, 0, target).unsqueezed(1))
    return where(ignored, 0, -found.without([1]))


LAYERS: dict[str, Callable[..., Any]] = {
    "conv1d": _conv1d,
    "scaled_dot_product_attention": _scaled_dot_product_attention,
    "multi_head_attention_forward": _multi_head_attention,
    "mse_loss": _loss(lambda input, target: (input - target) * (input - target)),
    "l1_loss": _loss(lambda input, target: (input - target).apply("abs")),
    "binary_cross_entropy_with_logits": _loss(
        lambda input, target: (1 - target) * input - pointwise(ELEMENTWISE["log_sigmoid"], input)
    ),
    "cross_entropy": _loss(_cross_entropy),
}
