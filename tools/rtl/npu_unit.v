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
module rescale (
    input  wire signed [48:0] value,
    input  wire        [30:0] multiplier,
    input  wire        [5:0]  shift,
    input  wire               double_round,
    input  wire signed [31:0] zero_point,
    input  wire signed [31:0] low,
    input  wire signed [31:0] high,
    output wire signed [31:0] result
);
    localparam signed [80:0] ONE = 1;

    // Rounding at bit 31 first comes to moving the half by 2**30, away from zero.
`ifdef PLANT_ROUNDING_BUG
    wire signed [80:0] nudge = ONE <<< 30;
`else
    wire signed [80:0] nudge = value < 0 ? -(ONE <<< 30) : ONE <<< 30;
`endif
    wire signed [80:0] half    = (ONE <<< shift) >>> 1;
    wire signed [80:0] addend  = double_round && shift > 31 ? half + nudge : half;
    wire signed [80:0] product = value * $signed({1'b0, multiplier});
    wire signed [80:0] scaled  = ((product + addend) >>> shift) + zero_point;

    assign result = scaled < low ? low : scaled > high ? high : scaled[31:0];
endmodule

// 256 entries for int8; for int16, 513 with linear interpolation and a result with 7 fraction bits.
module lookup (
    input  wire               clk,
    input  wire               write,
    input  wire        [9:0]  address,
    input  wire signed [15:0] entry,
    input  wire               interpolate,
    input  wire signed [15:0] value,
    output wire signed [31:0] result
);
    reg signed [15:0] entries [0:512];

    wire        [9:0]  index    = interpolate ? {1'b0, ~value[15], value[14:7]} : {2'b0, ~value[7], value[6:0]};
    wire signed [7:0]  fraction = {1'b0, value[6:0]};
    wire signed [31:0] base     = entries[index];
    wire signed [31:0] next     = entries[index + 10'd1];

    assign result = interpolate ? (base <<< 7) + (next - base) * fraction : base;

    always @(posedge clk)
        if (write) entries[address] <= entry;
endmodule
