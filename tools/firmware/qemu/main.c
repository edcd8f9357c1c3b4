/* The int8 projection model behind the agent. export_model.py writes model.h. */

#include "an547.h"
#include "kernels.h"
#include "model.h"
#include "npu_agent.h"

static int8_t input[CHANNELS * WIDTH], output[CHANNELS * WIDTH];
static int8_t latent[WIDTH * LATENT_CHANNELS], levels[WIDTH * LATENT_CHANNELS];

static bool infer(void) {
    static int8_t by_pixel[WIDTH * CHANNELS];
    transpose(CHANNELS, WIDTH, input, by_pixel);
    pointwise(&down, WIDTH, by_pixel, latent);
    look_up(table, WIDTH * LATENT_CHANNELS, latent, levels);
    pointwise(&up, WIDTH, levels, by_pixel);
    transpose(WIDTH, CHANNELS, by_pixel, output);
    return true;
}

static const npu_agent_tensor tensors[] = {
    {NPU_AGENT_INPUT, "int8", input, sizeof input, "x"},
    {NPU_AGENT_OUTPUT, "int8", output, sizeof output, "output"},
    {NPU_AGENT_INNER, "int8", latent, sizeof latent, LATENT_NAME},
    {NPU_AGENT_INNER, "int8", levels, sizeof levels, LEVELS_NAME},
};

static const npu_agent_board board = {
    .name = "mps3-an547",
    .model_sha256 = MODEL_SHA256,
    .tensors = tensors,
    .tensor_count = sizeof tensors / sizeof *tensors,
    .write = board_write,
    .infer = infer,
    .microseconds = board_microseconds,
};

int main(void) {
    static npu_agent agent;
    npu_agent_start(&agent, &board);
    for (;;) npu_agent_receive(&agent, board_read());
}
