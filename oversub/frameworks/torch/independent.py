"""The table of operators' independent dimensions, in the notation of `signatures`.

Attention, convolutions and losses have tables of their own.
"""

from __future__ import annotations

from collections.abc import Callable

from oversub.frameworks.torch.allocations import (
    TO_SORT,
    TO_TRANSFORM,
    copies,
    resized,
    size_of,
    to_scan,
)
from oversub.frameworks.torch.operator import Arguments, named
from oversub.frameworks.torch.signatures import Independent, Signature
from oversub.outofcore.call import Call
from oversub.outofcore.dimensions import Axis, Tile, scaled
from oversub.outofcore.tiler import Rule

_Dependent = Callable[[Arguments], Signature | str | None]


def _layer_norm(text: str) -> _Dependent:
    return lambda arguments: Signature(text, along=range(-len(arguments["normalized_shape"]), 0))


def _batch_norm(text: str) -> _Dependent:
    """In training, the statistics are taken across the batch."""

    def signature(arguments: Arguments) -> str:
        training = arguments.get("training", arguments.get("train", True))
        return text.replace("n", ".") if training else text

    return signature


def _group_norm(text: str) -> _Dependent:
    def sizes(_: Tile, part: Arguments) -> Arguments:
        samples, channels = part["input"].shape[:2]
        return {"N": samples, "C": channels, "group": channels * part["group"] // part["C"]}

    def signature(arguments: Arguments) -> Signature | None:
        groups, channels = arguments["group"], arguments["C"]
        if groups < 1 or arguments["input"].shape[:2] != (arguments["N"], channels):
            return None
        spans = {"G": Axis("g", scaled(channels // groups))}
        return Signature(text, spans=spans, lengths={"g": groups}, before=sizes)

    return signature


def _weight_norm(text: str) -> _Dependent:
    """Its `dim` is the one axis that it does not work along."""
    return lambda arguments: text.replace("d", "." * arguments["dim"] + "d")


def _upsample_backward(_: Arguments) -> Signature:
    def input_size(_: Tile, part: Arguments) -> Arguments:
        return {"input_size": [*part["grad_output"].shape[:2], *part["input_size"][2:]]}

    return Signature("nc -> nc", before=input_size)


def _unfold_backward(arguments: Arguments) -> Signature | None:
    if not (rank := len(arguments["input_sizes"])):
        return None
    axis = arguments["dim"] % rank

    def input_sizes(_: Tile, part: Arguments) -> Arguments:
        sizes = list(part["grad_in"].shape[:rank])
        sizes[axis] = part["input_sizes"][axis]
        return {"input_sizes": sizes}

    return Signature("~ -> ~", along=[axis, rank], before=input_sizes)


def _flip(arguments: Arguments) -> Signature:
    def mirrored(name: str, length: int) -> Axis:
        return Axis(name, lambda cut: slice(length - cut.stop, length - cut.start))

    shape = arguments["self"].shape
    letters = [chr(ord("A") + axis) for axis in range(len(shape))]
    sources = list(letters)
    spans = {}
    for axis in (dim % len(shape) for dim in arguments["dims"] if shape):
        sources[axis] = chr(ord("a") + axis)
        spans[sources[axis]] = mirrored(letters[axis], shape[axis])
    return Signature(f"{''.join(sources)} -> {''.join(letters)}", spans=spans)


def _roll(arguments: Arguments) -> Signature:
    return Signature("~ -> ~", along=arguments["dims"] or None)


def _triangle(_: Arguments) -> Signature:
    def diagonal(tile: Tile, part: Arguments) -> Arguments:
        row, column = (tile[name].start if name in tile else 0 for name in "rc")
        return {"diagonal": part["diagonal"] + row - column}

    return Signature("*rc -> *rc", before=diagonal)


def _searchsorted(arguments: Arguments) -> str:
    return ", *, -> *" if arguments["sorted_sequence"].ndim == 1 else "*., *r, *. -> *r"


def _solver(results: str, matrix: str, right: str) -> _Dependent:
    """The right-hand side is a batch of vectors if it has the shape of one."""

    def signature(arguments: Arguments) -> str | None:
        a, b = arguments[matrix], arguments[right]
        # Other drivers leave out the residuals if any one matrix lacks rank.
        if arguments.get("driver") not in (None, "gels", "gelsy"):
            return None
        if b.ndim == 1 or b.shape == a.shape[:-1]:
            return f"*.., *. -> {results}" if b.ndim == a.ndim - 1 else None
        return f"*.., *.. -> {results}" if a.ndim == b.ndim else None

    return signature


def _allocated_by_gather(call: Call) -> int:
    return int(named(call)["index"].numel() * call.args[0].itemsize)


def _allocated_by_cdist(call: Call) -> int:
    arguments = named(call)
    x1, x2 = arguments["x1"], arguments["x2"]
    # The backward pass keeps every term of every distance.
    terms = size_of(x1) * x2.shape[-2] if x2.ndim > 1 and x1.numel() else 0
    return int(copies(2)(call) + (terms if "grad" in arguments else terms // x1.shape[-1]))


def _each(families: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(families.split(), rule)


def _with_backward(families: str, forward: Rule, backward: Rule) -> dict[str, Rule]:
    return _each(families, forward) | {f"{name}_backward": backward for name in families.split()}


_ALONG_AXES: dict[str, Rule] = {
    **_each("_softmax _log_softmax glu", Independent("~ -> ~")),
    **_each("cumsum cumprod _logcumsumexp", Independent("~ -> ~", to_scan)),
    **_each("_softmax_backward_data _log_softmax_backward_data", Independent("~, ~ -> ~")),
    "glu_backward": Independent("~, ~ -> ~"),
    **_each("_cummax_helper _cummin_helper", Independent("~, ~, ~ ->")),
    **_each("sort topk mode", Independent("~ -> ~, ~", TO_SORT)),
    **_each("kthvalue median nanmedian", Independent("~ -> ~, ~", copies(1, per_element=8))),
    **_each("_fft_c2c _fft_r2c _fft_c2r", Independent("~ -> ~", TO_TRANSFORM)),
    "linalg_cross": Independent("?~, ?~ -> ~"),
    "roll": Independent(_roll),
    "unfold_backward": Independent(_unfold_backward, resized()),
}

_INDEXING: dict[str, Rule] = {
    "gather": Independent("~, ~ -> ~", _allocated_by_gather),
    **_each(
        "scatter scatter_add scatter_reduce", Independent("~, ~, ~ -> ~ | ~, ~ -> ~", copies(1))
    ),
    "index_reduce": Independent("~, , ~ -> ~", copies(1)),
    **_each("bucketize isin", Independent("*, -> *", copies(2, per_element=24))),
    "searchsorted": Independent(_searchsorted, copies(1, per_element=8)),
    "flip": Independent(_flip, copies(1)),
    **_each("tril triu", Independent(_triangle, copies(1))),
}

_NORMALISATIONS: dict[str, Rule] = {
    "native_layer_norm": Independent(_layer_norm("~, , -> ~, ~, ~")),
    "native_layer_norm_backward": Independent(_layer_norm("~, ~, ~, ~, , -> ~, +, +")),
    "_fused_rms_norm": Independent(_layer_norm("~, -> ~, ~")),
    "_fused_rms_norm_backward": Independent(_layer_norm("~, ~, ~, -> ~, +")),
    **_each(
        "native_batch_norm _native_batch_norm_legit",
        Independent(_batch_norm("nc, c, c, c, c -> nc, c, c | nc, c, c -> nc, c, c")),
    ),
    "native_batch_norm_backward": Independent(_batch_norm("nc, nc, c, c, c, c, c -> nc, +c, +c")),
    "native_group_norm": Independent(_group_norm("nG, G, G -> nG, ng, ng")),
    "native_group_norm_backward": Independent(_group_norm("nG, nG, ng, ng, G -> nG, +G, +G")),
    "_weight_norm_interface": Independent(_weight_norm("d, d -> d, d")),
    "_weight_norm_interface_backward": Independent(_weight_norm("d, d, d, d -> d, d")),
}

_IMAGES: dict[str, Rule] = {
    **_with_backward(
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d "
        "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d "
        "_upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa "
        "_upsample_bicubic2d_aa",
        Independent("nc -> nc", resized()),
        Independent(_upsample_backward, resized()),
    ),
    **_with_backward(
        "reflection_pad1d replication_pad1d",
        Independent("*. -> *", resized()),
        Independent("*., *. -> *"),
    ),
    **_with_backward(
        "reflection_pad2d replication_pad2d _adaptive_avg_pool2d",
        Independent("*.. -> *", resized()),
        Independent("*.., *.. -> *"),
    ),
    **_with_backward(
        "reflection_pad3d replication_pad3d _adaptive_avg_pool3d adaptive_avg_pool3d",
        Independent("*... -> *", resized()),
        Independent("*..., *... -> *"),
    ),
    "adaptive_avg_pool2d": Independent("*.. -> *", resized()),
    "adaptive_max_pool2d": Independent("*.. -> *, *", resized()),
    "adaptive_max_pool3d": Independent("*... -> *, *", resized()),
    **_each(
        "adaptive_max_pool2d_backward fractional_max_pool2d_backward",
        Independent("*.., *.., *.. -> *"),
    ),
    **_each(
        "adaptive_max_pool3d_backward fractional_max_pool3d_backward",
        Independent("*..., *..., *... -> *"),
    ),
    "fractional_max_pool2d": Independent("*.., *. -> *, *", resized()),
    "fractional_max_pool3d": Independent("*..., *. -> *, *", resized()),
    "max_unpool2d": Independent("*.., *.. -> *", resized()),
    "max_unpool3d": Independent("*..., *... -> *", resized()),
    **_with_backward(
        "grid_sampler_2d grid_sampler_3d",
        Independent("nc, nh -> nch", resized()),
        Independent("nch, nc, nh -> +nc, +nh"),
    ),
    "cudnn_grid_sampler": Independent("n, n -> n", resized()),
    "cudnn_grid_sampler_backward": Independent("n, n, n -> n, n"),
    "im2col": Independent("*... -> *", resized()),
    "col2im": Independent("*.. -> *", resized()),
    **_each("pixel_shuffle pixel_unshuffle", Independent("*... -> *")),
    "channel_shuffle": Independent("n.h -> n.h"),
}

_ELEMENTS: dict[str, Rule] = {
    "log_sigmoid_forward": Independent("* -> *, *"),
    "log_sigmoid_backward": Independent("*, *, * -> *"),
    "_prelu_kernel_backward": Independent("?*, ?*, ?* -> *, *"),
}

# Solvers work on copies in column-major order, and have a workspace beside them.
_FACTORS = copies(5)
_LINEAR_ALGEBRA: dict[str, Rule] = {
    **_each("cholesky cholesky_inverse _linalg_eigvals", Independent("*.. -> *", _FACTORS)),
    **_each(
        "linalg_cholesky_ex linalg_inv_ex linalg_qr geqrf _linalg_eigh linalg_eig",
        Independent("*.. -> *, *", _FACTORS),
    ),
    **_each(
        "linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex _linalg_det _linalg_svd",
        Independent("*.. -> *, *, *", resized(3)),
    ),
    "_linalg_slogdet": Independent("*.. -> *, *, *, *", _FACTORS),
    "linalg_matrix_exp": Independent("*.. -> *", copies(16)),  # powers of each matrix
    "linalg_householder_product": Independent("*.., *. -> *", _FACTORS),
    "lu_unpack": Independent("*.., *. -> *, *, *", resized(2)),
    "ormqr": Independent("*.., *., *.. -> *", _FACTORS),
    **_each(
        "linalg_solve_triangular _cholesky_solve_helper", Independent("?*.., ?*.. -> *", _FACTORS)
    ),
    "triangular_solve": Independent("?*.., ?*.. -> *, *", _FACTORS),
    **_each("linalg_lu_solve linalg_ldl_solve", Independent("?*.., ?*., ?*.. -> *", _FACTORS)),
    "_linalg_solve_ex": Independent(_solver("*, *, *, *", "A", "B"), _FACTORS),
    "linalg_lstsq": Independent(_solver("*, *, *, *", "self", "b"), _FACTORS),
    "_addmm_activation": Independent("?rc, r., .c -> rc", resized()),
    "_int_mm": Independent("r., .c -> rc", resized()),
    "_cdist_forward": Independent("?*r., ?*s. -> *rs", _allocated_by_cdist),
    "_cdist_backward": Independent("*rs, *r., *s., *rs -> +*r", _allocated_by_cdist),
}

RULES = _ALONG_AXES | _INDEXING | _NORMALISATIONS | _IMAGES | _ELEMENTS | _LINEAR_ALGEBRA
