// The parts of npu_unit.v as one int8 lane, with each stage's value on a port. Both live examples drive it.

module lane (
    input  wire               clk,
    input  wire               load,       // Start a sum from `bias`.
    input  wire               enable,     // Add one product.
    input  wire signed [31:0] bias,
    input  wire signed [7:0]  value,
    input  wire signed [7:0]  weight,
    input  wire signed [7:0]  input_zp,
    input  wire        [30:0] multiplier,
    input  wire        [5:0]  shift,
    input  wire        [2:0]  rounding,
    input  wire signed [7:0]  output_zp,
    input  wire               write,      // Store `entry` at `address` of the table.
    input  wire        [7:0]  address,
    input  wire signed [7:0]  entry,
    output wire signed [31:0] sum,
    output wire signed [31:0] scaled,
    output wire signed [31:0] result
);
    wire signed [16:0] centred = value - input_zp, wide_weight = weight;
    wire signed [48:0] wide_sum = sum;
    wire signed [15:0] wide_entry = entry;

    mac #(32) mac (clk, load, enable, bias, centred, wide_weight, sum);
    rescale rescale (wide_sum, multiplier, {1'b0, shift}, rounding, {{24{output_zp[7]}}, output_zp}, -128, 127, scaled);
    lookup lookup (clk, write, {2'b0, address}, wide_entry, 1'b0, scaled[15:0], result);
endmodule
