"""Calls that only one side accepts, keyed by the start of their row in docs/differences.md."""

import re

import mlx.core as mx
import numpy as np

# Patterns for our message, then "[empty]" if PyTorch's result is.
ONLY_IN_PYTORCH = {
    "All ops": r"must be (bool, .*)?float32",
    "`device` of a layer": r"device must be None|dtype must be mx",
    "An int, a number or a flag given as something else": (
        r"must be (an? (int|number|mx.array|tuple|list)|True or False)|must hold \(height, width\)"
    ),
    "Sizes and indices from 2³¹": (
        r"under 2\*\*31(, got -?\d{10}| elements|$| \[)|at most 2\*\*26|window spanning [^)]*\d{10}"
    ),
    "Settings with no meaning": (
        r"(eps|momentum|alpha|negative_slope|other|scale|norm|norm_type) must be finite"
        r"|(dropout|dropout_p|label_smoothing|max_norm) must be from 0|value must fit"
        r"|(?i:^max_?unpool).* must be at least \d and"
    ),
    "A mistake that PyTorch does not look at": (
        r"(?i:^(avg_?pool1d|max_?unpool|roi_?align|deform_?conv)).*must be one int or \d of them"
        r"|^Upsampling.*give either size or scale_factor"
        r"|^(deform_conv2d|DeformConv2d): bias must have shape"
        r"|(?i:^roi_?align): (\w+ must have shape|a list of boxes)"
        r"|^(cross_entropy|nll_loss|\w+Loss): weight must have shape"
        r"|(?i:^adaptive_?avg_?pool)\dd: input must have shape"
        r"|^(batch|instance)_norm: .*(must have shape|must both be given)"
        r"|(?i:^conv_?transpose)\dd: output_padding must be smaller.*\[empty\]$"
        r"|^BatchNorm\dd: input must have shape .*\[empty\]$"
        r"|^scaled_dot_product_attention: .*must (have shapes|broadcast).*[( ]0[,)]"
        r"|^multi_scale_deformable_attention: \w+ must have shape"
    ),
    "An input with no channels": (
        r"only the batch axis|none of those three empty|none empty|with C > 0"
        r"|(?i:^roi_?align): output_size must be at least 1"
        r"|^interpolate: size must be at least 1|scale_factor .* leaves"
        r"|(scale_factor must be finite|channels must be at least 1).*\[empty\]$"
    ),
    "A transposed convolution, or `pad`": r"crops too much|padding leaves an output",
    "Circular `pad`": r"'circular' can add at most .* got pad \([^)]*-",
    "Max pooling, a dilated window": r"a window holds only padding",
    "`roi_align` |": r"sampling_ratio must be at most 64",
    "`DeformConv2d`": r"^DeformConv2d: input must have \d+ channels",
    "Losses, `size_average`": r"size_average and reduce must be None",
    "`embedding`, `sparse=True`": r"sparse must be False|norm_type must be from 0",
    "`InstanceNorm` without parameters": r"^InstanceNorm\dd: input must have shape .* with C =",
    "`dropout2d` of two axes": r"^[dD]ropout\dd: input must have shape",
    "`linear` |": r"^linear: bias must have shape",
    "`add`, `mul` and `cat`": r"^cat: .*\(0,\)",
}

# Patterns for the op's name and PyTorch's message, then "[NaN]" if our result holds one.
ONLY_HERE = {
    "All ops": r"^(interpolate: .*nearest|UpsamplingNearest|pad: |\w+Pad\dd).*not implemented for",
    "A flag given as 0, 1 or NumPy's bool": (
        r"must be bool, not (int|numpy)|Boolean alpha|cond must be a bool|numpy.\w+' has no len"
        r"|upsample_\w+\(\) received an invalid .* got \(Tensor, \w+, (int|numpy.\w+), "
    ),
    "A size for each axis": (
        r"(?i:^(un)?fold): .*equals to 2, but got size 1"
        r"|(?i:^(roi_?align|max_?unpool\dd)): IndexError: tuple index"
        r"|(?i:^max_?unpool).*(a sequence containing|elements .*in output_size)"
        r"|^\w*[cC]onv\w*: .*(size mismatch for weight|expected 2, got 1)|^Upsampl.*not 'list'"
        r"|^layer_norm: .*must be tuple of ints, not (int|numpy.u?int)"
    ),
    "`avg_pool1d`, `adaptive_*_pool1d`": (
        r"(?i:^adaptive).*(has no len|must be tuple of ints)|^AvgPool1d: .*divisor_override"
    ),
    "`max_unpool*`, an index out of range": r"invalid max index.*\[NaN\]$",
    "`deform_conv2d` |": r"(?i:^deform_?conv2d): .*(values to unpack|unexpected keyword argument)",
    "A class or an embedding id out of range": (
        r"(out of range|out of bounds|dim should be positive).*\[NaN\]$"
    ),
    "Edge cases with one clear result": (
        r"^linear: .*mat2 must be a matrix|eps must be positive"
        r"|(?i:^cross_?entropy).*floating point type for target with class probabilities"
        r"|^(batch|instance)_norm: .*out of range for tensor of size \[0\]"
        r"|(?i:^group_?norm): .*to be greater than 0|(?i:^embedding): .*inf norm on an empty tensor"
        r"|(?i:^embedding): .*(out of DATA bounds|tensor of size \[\d+, 0\])"
        r"|(?i:^(nll_?loss|cross_?entropy)).*0D or 1D target tensor expected"
        r"|^scaled_dot_product_attention: .*doesn't match the broadcast shape"
    ),
    "`MultiheadAttention`, `is_causal`": r"Need attn_mask if specifying the is_causal hint",
}


def is_oracle_unreliable(name, arguments, result):
    """Whether both sides accept the call, but PyTorch's result is undefined or wrong."""
    if name in ("roi_align", "RoIAlign"):
        # It reads out of bounds for a bad image index, and its count of samples overflows.
        boxes, batch = arguments.get("boxes", arguments.get("rois")), len(arguments["input"])
        images = np.zeros(0) if isinstance(boxes, tuple | list) else np.array(boxes[:, 0].tolist())
        scale = float(arguments.get("spatial_scale", 1))
        return ((images < 0) | (images >= batch)).any() or scale > 1e6
    if name == "interpolate":
        # Filters spread inf and NaN differently, and its antialiasing is wrong for a width of 1.
        filters = not arguments.get("mode", "nearest").startswith("nearest")
        has_nonfinite = filters and not mx.isfinite(arguments["input"]).all()
        return has_nonfinite or (arguments.get("antialias") and result.shape[-1] == 1)
    if re.fullmatch("(?i)pixel_?unshuffle", name):
        return not result.size  # It returns an empty input as it is.
    # It does not broadcast empty arrays.
    return name == "scaled_dot_product_attention" and not (result.size and arguments["key"].size)
