/* The board's side of `npu-sim board check`. docs/board-protocol.md specifies the protocol.
 *
 * C99, with no heap, no printf and no floating point. Describe the board, call npu_agent_start once, and
 * give each received character to npu_agent_receive from the main loop (not from an interrupt: it runs
 * the model).
 */
#ifndef NPU_AGENT_H
#define NPU_AGENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The longest command, 80 or more. Define it as 80 if MLPerf Tiny's code collects the commands. */
#ifndef NPU_AGENT_COMMAND_BYTES
#define NPU_AGENT_COMMAND_BYTES 256
#endif

typedef enum { NPU_AGENT_INPUT, NPU_AGENT_OUTPUT, NPU_AGENT_INNER } npu_agent_role;

typedef struct {
    npu_agent_role role; /* List inputs and outputs in the model's order. */
    const char *type;    /* As NumPy names it: "int8", "uint8", "int16", "int32", "float32", "bool". */
    void *data;          /* Row-major and little-endian. An inner tensor must outlast the inference. */
    uint32_t bytes;
    const char *name; /* As in the model file. Inner tensors are matched by it. */
} npu_agent_tensor;

typedef struct {
    const char *name;
    const char *model_sha256; /* Of the model file, in hex, as sha256sum prints it. */
    const npu_agent_tensor *tensors;
    uint32_t tensor_count;

    void (*write)(const char *text, size_t length);
    bool (*infer)(void); /* Runs the model once. False if that failed. */

    /* The rest may be NULL. */
    void (*reset)(void);            /* Restores the model's initial state, before each inference. */
    uint32_t (*microseconds)(void); /* A clock that wraps at 2^32. */
    /* The name (without spaces) and value of counter `index` for the last inference; NULL after the last
     * counter. The one named "npu_active" is compared with the estimated NPU cycles. */
    const char *(*counter)(uint32_t index, uint64_t *value);
} npu_agent_board;

/* Private to npu_agent.c; here so that it can be allocated statically. */
typedef struct {
    const npu_agent_board *board;
    uint32_t line_crc;
    uint32_t length;
    bool has_results;
    char command[NPU_AGENT_COMMAND_BYTES + 1];
} npu_agent;

/* Announces the boot. `board` must outlive the agent. */
void npu_agent_start(npu_agent *agent, const npu_agent_board *board);

void npu_agent_receive(npu_agent *agent, char character);

/* For firmware that already speaks MLPerf Tiny: call this first in th_command_ready. If it returns true it
 * has answered, m-ready included; otherwise the command is not the agent's. */
bool npu_agent_command(npu_agent *agent, const char *command);

#ifdef __cplusplus
}
#endif

#endif
