// Drives lane.v with random transactions, against the functions that `npu-sim dpi` writes.

module dpi_bench;
    import npu_datapath_pkg::*;

    logic clk = 0, load = 0, enable = 0, write = 0;
    logic signed [31:0] bias, sum, scaled, result;
    logic signed [7:0] value, weight, input_zp, output_zp, entry;
    logic [30:0] multiplier;
    logic [7:0] address;
    logic [5:0] shift;
    logic [2:0] rounding;
    int entries[256];

    lane dut (.*);

    task tick;
        #1 clk = 1;
        #1 clk = 0;
    endtask

    function automatic int between(int low, int high);
        return low + int'($urandom_range(high - low));
    endfunction

    task automatic compare(int number, string stage, longint found, longint expected);
        if (found !== expected) $fatal(1, "transaction %0d: '%s' is %0d, expected %0d", number, stage, found, expected);
    endtask

    // Short sums and multipliers that are powers of two make ties common.
    task automatic transact(int number);
        int size = between(0, 1) == 1 ? 3 : 127;
        longint expected;
        bias = between(-100, 100);
        input_zp = between(-size - 1, size);
        output_zp = between(-20, 20);
        multiplier = between(0, 1) == 1 ? 1 << 30 : 1 << 30 | $urandom;
        shift = between(31, size == 3 ? 34 : 40);
        rounding = between(NPU_SINGLE, NPU_HALF_EVEN);
        expected = npu_accumulate(0, bias);
        load = 1; tick; load = 0; enable = 1;
        repeat (between(1, 8)) begin
            value = between(-size - 1, size);
            weight = between(-size - 1, size);
            expected = npu_accumulate(expected, (value - input_zp) * weight);
            tick;
        end
        enable = 0;
        expected = npu_finish_sum(expected, 32);
        compare(number, "accumulator", sum, expected);
        expected = npu_rescale(expected, multiplier, shift, rounding, output_zp, -128, 127);
        compare(number, "rescale", scaled, expected);
        compare(number, "table", result, npu_table8(expected, entries));
    endtask

    initial begin
        write = 1;
        foreach (entries[at]) begin
            entries[at] = between(-128, 127);
            address = at; entry = entries[at]; tick;
        end
        write = 0;
        for (int number = 0; number < 100000; number++) transact(number);
        $display("100000 transactions matched.");
        $finish;
    end
endmodule
