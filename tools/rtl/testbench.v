// Runs one case of `npu-sim vectors` through the unit, and dumps what comes out into the case's folder.
// simulate.py sets the parameters from the manifest. A layer without weights starts from its accumulators.

module testbench;
    parameter ACCUMULATOR_BITS = 48, SATURATES = 0, MULTIPLIER_BITS = 32;
    parameter HAS_WEIGHTS = 0, DEPTHWISE = 0, HAS_RESCALE = 0, TABLE_ENTRIES = 0;
    parameter INPUT_BITS = 8, INPUT_SIGNED = 1, WEIGHT_BITS = 8, BIAS_BITS = 32, SUM_BITS = 32, OUTPUT_BITS = 8;
    parameter INPUTS = 1, WEIGHTS = 1, BIASES = 1, SCALES = 1, OUTPUTS = 1;
    // Extents and window, as depth, height and width. A 2-D convolution has a depth of 1.
    parameter ID = 1, IH = 1, IW = 1, IC = 1, OD = 1, OH = 1, OW = 1, OC = 1, KD = 1, KH = 1, KW = 1;
    parameter SD = 1, SH = 1, SW = 1, DD = 1, DH = 1, DW = 1, PD = 0, PH = 0, PW = 0;
    parameter signed [31:0] INPUT_ZP = 0, WEIGHT_ZP = 0, RESCALE_ZP = 0, OUTPUT_ZP = 0, LOW = 0, HIGH = 0;
    parameter ROUNDING = 0, FOLDER = "./", SOURCE = "input0.hex", TABLE = "step0_table.hex";
    localparam INTERPOLATES = TABLE_ENTRIES % 2;
    // A sum saturates once, when it is finished, so until then it needs guard bits.
    localparam MAC_BITS = SATURATES ? 64 : ACCUMULATOR_BITS;
    localparam signed [63:0] MOST = (64'sd1 <<< (ACCUMULATOR_BITS - 1)) - 1, LEAST = ~MOST;

    reg        [INPUT_BITS-1:0]  inputs      [0:INPUTS-1];
    reg signed [WEIGHT_BITS-1:0] weights     [0:WEIGHTS-1];
    reg signed [BIAS_BITS-1:0]   biases      [0:BIASES-1];
    reg        [31:0]            multipliers [0:SCALES-1];
    reg        [7:0]             shifts      [0:SCALES-1];
    reg signed [(INTERPOLATES ? 15 : 7):0] entries [0:(INTERPOLATES ? TABLE_ENTRIES - 1 : 255)];

    reg clk = 0, load = 0, enable = 0, write = 0;
    reg signed [MAC_BITS-1:0] bias;
    reg signed [16:0] value, weight;
    reg signed [47:0] held;
    reg        [MULTIPLIER_BITS-2:0] multiplier;
    reg signed [6:0]  shift;
    reg        [9:0]  address;
    reg signed [15:0] entry;
    wire signed [MAC_BITS-1:0] sum;
    wire signed [48:0] centred = held - RESCALE_ZP;
    wire signed [31:0] scaled, found;
    wire signed [47:0] staged = HAS_RESCALE ? scaled : held;
    wire signed [47:0] result = TABLE_ENTRIES ? found : staged;

    mac #(MAC_BITS) mac (clk, load, enable, bias, value, weight, sum);
    rescale #(MULTIPLIER_BITS) rescale (centred, multiplier, shift, ROUNDING[2:0], OUTPUT_ZP, LOW, HIGH, scaled);
    lookup #(INTERPOLATES ? $clog2(TABLE_ENTRIES - 1) : 9) lookup (
        clk, write, address, entry, INTERPOLATES != 0, staged[15:0], found);

    integer sums_file, outputs_file, at, channel, batch, tap, d, h, w, c, pixel;

    task tick;
        begin #1 clk = 1; #1 clk = 0; end
    endtask

    function signed [48:0] input_at(input integer index);
        input_at = INPUT_SIGNED ? $signed(inputs[index]) : $signed({1'b0, inputs[index]});
    endfunction

    task add_product(input integer input_index, input integer weight_index);
        begin
            value = input_at(input_index) - INPUT_ZP;
            weight = weights[weight_index] - WEIGHT_ZP;
            tick;
        end
    endtask

    task accumulate;
        begin
            bias = biases[channel % BIASES];
            load = 1; tick; load = 0; enable = 1;
            batch = at / (OC * OW * OH * OD);
            for (tap = 0; tap < KD * KH * KW; tap = tap + 1) begin
                d = at / (OC * OW * OH) % OD * SD - PD + tap / (KW * KH) * DD;
                h = at / (OC * OW) % OH * SH - PH + tap / KW % KH * DH;
                w = at / OC % OW * SW - PW + tap % KW * DW;
                pixel = (((batch * ID + d) * IH + h) * IW + w) * IC;
                if (d >= 0 && d < ID && h >= 0 && h < IH && w >= 0 && w < IW)
                    if (DEPTHWISE) add_product(pixel + channel / (OC / IC), tap * OC + channel);
                    else for (c = 0; c < IC; c = c + 1)
                        add_product(pixel + c, (channel * KD * KH * KW + tap) * IC + c);
            end
            enable = 0;
            held = sum > MOST ? MOST : sum < LEAST ? LEAST : sum;
            $fdisplay(sums_file, "%h", held[SUM_BITS-1:0]);
        end
    endtask

    initial begin
        $readmemh({FOLDER, SOURCE}, inputs);
        if (HAS_WEIGHTS) begin
            $readmemh({FOLDER, "weights.hex"}, weights);
            $readmemh({FOLDER, "bias.hex"}, biases);
            sums_file = $fopen({FOLDER, "accumulator.dut.hex"}, "w");
        end
        if (HAS_RESCALE) begin
            $readmemh({FOLDER, "step0_multiplier.hex"}, multipliers);
            $readmemh({FOLDER, "step0_shift.hex"}, shifts);
        end
        if (TABLE_ENTRIES) $readmemh({FOLDER, TABLE}, entries);
        write = 1;
        for (at = 0; at < TABLE_ENTRIES; at = at + 1) begin
            address = at; entry = entries[at]; tick;
        end
        write = 0;

        outputs_file = $fopen({FOLDER, "output.dut.hex"}, "w");
        for (at = 0; at < OUTPUTS; at = at + 1) begin
            channel = at % OC;
            if (HAS_WEIGHTS) accumulate;
            else held = input_at(at);
            multiplier = multipliers[channel % SCALES];
            shift = shifts[channel % SCALES];
            #1 $fdisplay(outputs_file, "%h", result[OUTPUT_BITS-1:0]);
        end
        $fclose(outputs_file);
        if (HAS_WEIGHTS) $fclose(sums_file);
    end
endmodule
