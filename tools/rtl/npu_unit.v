// One lane of an NPU: multiply and accumulate, rescale, clamp, look up. Synthesisable Verilog-2005.
// Define PLANT_ROUNDING_BUG to get a classic mistake: negative ties of the second rounding go up.

module mac #(parameter BITS = 48) (
    input  wire                   clk,
    input  wire                   load,      // Start a sum from `bias`.
    input  wire                   enable,    // Add one product.
    input  wire signed [BITS-1:0] bias,
    input  wire signed [16:0]     value,     // Both operands come less their zero points.
    input  wire signed [16:0]     weight,
    output reg  signed [BITS-1:0] sum
);
    wire signed [33:0] product = value * weight;

    always @(posedge clk)
        if (load) sum <= bias;
        else if (enable) sum <= sum + product;
endmodule

// value * multiplier / 2**shift, rounded, plus the zero point, held between `low` and `high`.
module rescale #(parameter MULTIPLIER_BITS = 32) (
    input  wire signed [48:0]                value,
    input  wire        [MULTIPLIER_BITS-2:0] multiplier,  // It is never negative, so it has no sign bit.
    input  wire signed [6:0]                 shift,       // A negative shift is to the left.
    input  wire        [2:0]                 rounding,
    input  wire signed [31:0]                zero_point,
    input  wire signed [31:0]                low,
    input  wire signed [31:0]                high,
    output wire signed [31:0]                result
);
    localparam SINGLE = 0, DOUBLE = 1, DOUBLE_UP = 2, TRUNCATE = 3, HALF_AWAY = 4, HALF_EVEN = 5;
    localparam signed [82:0] ONE = 1;

    wire        [5:0]  left    = shift < 0 ? -shift : 0;
    wire        [5:0]  right   = shift < 0 ? 0 : shift;
    wire signed [82:0] product = (value * $signed({1'b0, multiplier})) <<< left;
    wire signed [82:0] half    = (ONE <<< right) >>> 1;

    // Rounding at bit 31 first comes to moving the half by 2**30, away from zero.
`ifdef PLANT_ROUNDING_BUG
    wire signed [82:0] nudge = ONE <<< 30;
`else
    wire signed [82:0] nudge = value < 0 && rounding == DOUBLE ? -(ONE <<< 30) : ONE <<< 30;
`endif
    wire twice    = (rounding == DOUBLE || rounding == DOUBLE_UP) && right > 31;
    wire tie_down = right != 0 && (rounding == HALF_AWAY ? value < 0 : rounding == HALF_EVEN && !product[right]);
    wire signed [82:0] addend = rounding == TRUNCATE ? 0 : twice ? half + nudge : tie_down ? half - ONE : half;
    wire signed [82:0] scaled = ((product + addend) >>> right) + zero_point;

    assign result = scaled < low ? low : scaled > high ? high : scaled[31:0];
endmodule

// 256 entries for int8. For int16, 2**SEGMENT_BITS + 1 with linear interpolation, and 7 fraction bits in the result.
module lookup #(parameter SEGMENT_BITS = 9) (
    input  wire               clk,
    input  wire               write,
    input  wire        [9:0]  address,
    input  wire signed [15:0] entry,
    input  wire               interpolate,
    input  wire signed [15:0] value,
    output wire signed [31:0] result
);
    localparam STEP_BITS = 16 - SEGMENT_BITS;

    reg signed [15:0] entries [0:512];

    wire        [15:0] position = {~value[15], value[14:0]};
    wire        [9:0]  index    = interpolate ? position >> STEP_BITS : {2'b0, ~value[7], value[6:0]};
    wire signed [16:0] fraction = {1'b0, value[STEP_BITS-1:0]};
    wire signed [33:0] base     = entries[index];
    wire signed [33:0] next     = entries[index + 10'd1];

    assign result = interpolate ? ((base <<< STEP_BITS) + (next - base) * fraction) >>> (STEP_BITS - 7) : base;

    always @(posedge clk)
        if (write) entries[address] <= entry;
endmodule
