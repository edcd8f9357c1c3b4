"""Mistakes of the kind that RTL has, each as one substitution in the sources of tools/rtl."""

from typing import NamedTuple

from tools.rtl.simulate import SOURCES


class Bug(NamedTuple):
    right: str
    wrong: str
    cause: str | None = None
    """The words in which `check` must name the cause. With None, it must be sure of no cause."""
    pattern: str | None = None

    def planted_in(self, folder):
        """Writes the changed sources, and returns their paths."""
        texts = {folder / path.name: path.read_text() for path in SOURCES}
        assert sum(text.count(self.right) for text in texts.values()) == 1
        for path, text in texts.items():
            path.write_text(text.replace(self.right, self.wrong))
        return list(texts)


SATURATE = "scaled < low ? low : scaled > high ? high : scaled[31:0]"
NUDGE = "value < 0 && rounding == DOUBLE ? -(ONE <<< 30) : ONE <<< 30"
INSIDE = "if (d >= 0 && d < ID && h >= 0 && h < IH && w >= 0 && w < IW)"
BIAS = "bias = biases[channel % BIASES];"
WRITE = '#1 $fdisplay(outputs_file, "%h", result[OUTPUT_BITS-1:0]);'
RESULT = "result = TABLE_ENTRIES ? found : staged;"

BUGS = {
    "sign and magnitude weights": Bug(
        "weight = weights[weight_index] - WEIGHT_ZP;",
        "weight = (weights[weight_index] == -128 ? 0 : weights[weight_index]) - WEIGHT_ZP;",
        "a weight of -128 counts as 0",
    ),
    "wrap for saturate": Bug(SATURATE, "scaled[31:0]", "wraps in place of saturating"),
    "no lower limit": Bug(SATURATE, "scaled > high ? high : scaled[31:0]", "saturating at the lower limit"),
    "negative ties": Bug(NUDGE, "ONE <<< 30", "'double' rounds as 'double-up'", "negative ties"),
    "no ties to even": Bug(
        "rounding == HALF_EVEN && !product[right]", "1'b0", "'half-even' rounds as 'single'", "ties"
    ),
    "truncation": Bug("rounding == TRUNCATE ? 0 :", "1 ? 0 :", "datapath.rounding=truncate"),
    "narrow accumulator": Bug(
        "SATURATES ? 64 : ACCUMULATOR_BITS;", "21;", "accumulator_bits=21 --set datapath.overflow=wrap"
    ),
    "narrow product": Bug("wire signed [33:0] product", "wire signed [15:0] product", "wraps at 16 bits"),
    "narrow multiplier": Bug(
        "{1'b0, multiplier}", "{1'b0, multiplier[30:12], 12'b0}", "multiplier loses its low 12 bits"
    ),
    "narrow shift": Bug("shift < 0 ? 0 : shift;", "shift < 0 ? 0 : shift[4:0];", "shift keeps only 5 bits"),
    "narrow bias": Bug(BIAS, f"{BIAS} bias = $signed(bias[15:0]);", "bias wraps at 16 bits"),
    "zero point in eight bits": Bug(
        "value = input_at(input_index) - INPUT_ZP;",
        "value = input_at(input_index) - INPUT_ZP; if (INPUT_BITS == 8) value = $signed(value[7:0]);",
        "an input less its zero point wraps at 8 bits",
    ),
    "unsigned weights": Bug(
        "reg signed [WEIGHT_BITS-1:0]", "reg [WEIGHT_BITS-1:0]", "weights are read as unsigned"
    ),
    "output zero point": Bug(
        ">>> right) + zero_point", ">>> right) - zero_point", "output zero point has the wrong sign"
    ),
    "padding with zero": Bug(
        INSIDE,
        "if (h < 0 || h >= IH || w < 0 || w >= IW) for (c = 0; c < (DEPTHWISE ? 1 : IC); c = c + 1) begin"
        " weight = weights[DEPTHWISE ? tap * OC + channel : (channel * KH * KW + tap) * IC + c] - WEIGHT_ZP;"
        " value = -INPUT_ZP; tick; end else",
        "padding holds 0",
        "padding",
    ),
    "right edge": Bug("w >= 0 && w < IW)", "w >= 0 && w < IW + (h < IH - 1))", None, "padding"),
    "no dilation": Bug("tap % KW * DW;", "tap % KW;", "dilation of columns is ignored"),
    "last input channel": Bug("c < IC; c", "c < IC - (IC > 1); c", "last input channel is left out"),
    "sum not cleared": Bug(
        "load = 1; tick;", "if (at) bias = bias + sum; load = 1; tick;", "accumulator is not cleared"
    ),
    "bias of the last channel": Bug(
        BIAS, "bias = OC > 1 && channel == OC - 1 ? 0 : biases[channel % BIASES];", None, "last channel"
    ),
    "late multiplier": Bug(
        "multipliers[channel % SCALES]",
        "multipliers[(channel + SCALES - 1) % SCALES]",
        "multiplier of the channel before",
    ),
    "stuck bit": Bug(
        RESULT, "result = (TABLE_ENTRIES ? found : staged) & ~48'd8;", "bit 3 of 'output' is stuck at 0"
    ),
    "swapped bytes": Bug(
        WRITE,
        '#1 if (OUTPUT_BITS == 16) $fdisplay(outputs_file, "%h", {result[7:0], result[15:8]});'
        f" else {WRITE[3:]}",
        "bytes of each word of 'output' are in reverse order",
    ),
    "stale output": Bug(
        WRITE,
        "begin : port reg [47:0] last; #1 if (at % 8 != 7) last = result;"
        ' $fdisplay(outputs_file, "%h", last[OUTPUT_BITS-1:0]); end',
        None,
        "stale",
    ),
    "table index": Bug("{2'b0, ~value[7], value[6:0]}", "{2'b0, value[7:0]}", "indexed by the unsigned"),
    "no interpolation": Bug("(next - base) * fraction", "0", "does not interpolate"),
}
