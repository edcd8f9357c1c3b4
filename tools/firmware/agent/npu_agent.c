#include "npu_agent.h"

#include <string.h>

#define PROTOCOL_VERSION 1
#define SEAL_LENGTH 10 /* " *" and eight digits */

/* CRC-32 as zlib computes it, a bit at a time: a table would cost 1 KiB to outrun a UART further. */
static uint32_t crc32(uint32_t crc, const void *data, size_t length) {
    const uint8_t *bytes = data;
    crc = ~crc;
    for (size_t i = 0; i < length; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
    }
    return ~crc;
}

/* Writing. Lines are sent as they are made, so their length needs no buffer. */

static void put(npu_agent *agent, const char *text) {
    size_t length = strlen(text);
    agent->line_crc = crc32(agent->line_crc, text, length);
    agent->board->write(text, length);
}

static void put_hex(npu_agent *agent, uint8_t byte) {
    static const char digits[] = "0123456789abcdef";
    const char pair[] = {digits[byte >> 4], digits[byte & 15], 0};
    put(agent, pair);
}

static void put_word(npu_agent *agent, const char *word) {
    put(agent, " ");
    put(agent, word);
}

static void put_number(npu_agent *agent, uint64_t value) {
    char text[21], *first = text + 20;
    *first = 0;
    do *--first = (char)('0' + value % 10);
    while (value /= 10);
    put_word(agent, first);
}

static void begin_line(npu_agent *agent, const char *kind) {
    agent->line_crc = 0;
    put(agent, "m-npu-");
    put(agent, kind);
}

static void end_line(npu_agent *agent) {
    uint32_t crc = agent->line_crc;
    put(agent, " *");
    for (int shift = 24; shift >= 0; shift -= 8) put_hex(agent, (uint8_t)(crc >> shift));
    put(agent, "\r\n");
}

static void put_counter(npu_agent *agent, const char *name, uint64_t value) {
    begin_line(agent, "counter");
    put_word(agent, name);
    put_number(agent, value);
    end_line(agent);
}

/* Reading. Each function moves the cursor past what it takes. */

static int digit_value(char digit) {
    if (digit >= '0' && digit <= '9') return digit - '0';
    if (digit >= 'a' && digit <= 'f') return digit - 'a' + 10;
    return -1;
}

static bool take_word(const char **cursor, const char *word) {
    size_t length = strlen(word);
    if (strncmp(*cursor, word, length) != 0) return false;
    *cursor += length;
    return true;
}

/* A number, and the space after it if the command goes on. */
static bool take_number(const char **cursor, int base, uint32_t *number) {
    const char *start = *cursor;
    uint64_t value = 0;
    for (int digit; (digit = digit_value(**cursor)) >= 0 && digit < base; ++*cursor) {
        value = value * (uint64_t)base + (uint64_t)digit;
        if (value > UINT32_MAX) return false;
    }
    *number = (uint32_t)value;
    return *cursor != start && (**cursor == 0 || take_word(cursor, " "));
}

static const npu_agent_tensor *take_tensor(const npu_agent *agent, const char **cursor, uint32_t *index) {
    bool known = take_number(cursor, 10, index) && *index < agent->board->tensor_count;
    return known ? &agent->board->tensors[*index] : NULL;
}

static bool is_sealed(const char *command) {
    size_t length = strlen(command);
    if (length < SEAL_LENGTH) return false;
    const char *seal = command + length - SEAL_LENGTH;
    uint32_t crc;
    return take_word(&seal, " *") && take_number(&seal, 16, &crc) && *seal == 0 &&
           crc == crc32(0, command, length - SEAL_LENGTH);
}

static bool is_within(const npu_agent_tensor *tensor, uint32_t offset, uint32_t length) {
    return offset <= tensor->bytes && length <= tensor->bytes - offset;
}

/* Commands. Each leaves its last line open, or writes nothing and returns why it refuses. */

static const char *info(npu_agent *agent) {
    begin_line(agent, "info");
    put_number(agent, PROTOCOL_VERSION);
    put_word(agent, agent->board->model_sha256);
    put_number(agent, agent->board->tensor_count);
    put_number(agent, NPU_AGENT_COMMAND_BYTES);
    return NULL;
}

static const char *describe(npu_agent *agent, const char *cursor) {
    static const char *const roles[] = {"input", "output", "inner"};
    uint32_t index;
    const npu_agent_tensor *tensor = take_tensor(agent, &cursor, &index);
    if (!tensor) return "no such tensor";
    begin_line(agent, "tensor");
    put_number(agent, index);
    put_word(agent, roles[tensor->role]);
    put_word(agent, tensor->type);
    put_number(agent, tensor->bytes);
    put_word(agent, tensor->name);
    return NULL;
}

static const char *store(npu_agent *agent, const char *cursor) {
    uint32_t index, offset, digits = 0;
    const npu_agent_tensor *tensor = take_tensor(agent, &cursor, &index);
    if (!tensor || tensor->role != NPU_AGENT_INPUT) return "no such input";
    if (!take_number(&cursor, 10, &offset)) return "bad offset";
    while (digit_value(cursor[digits]) >= 0) digits++;
    if (digits % 2 || cursor[digits] != ' ') return "bad digits";
    if (!is_within(tensor, offset, digits / 2)) return "outside the tensor";
    agent->has_results = false;
    uint8_t *bytes = (uint8_t *)tensor->data + offset;
    for (uint32_t i = 0; i < digits; i += 2)
        bytes[i / 2] = (uint8_t)(digit_value(cursor[i]) << 4 | digit_value(cursor[i + 1]));
    begin_line(agent, "put");
    put_number(agent, index);
    put_number(agent, offset);
    return NULL;
}

static uint32_t crc_of_inputs(const npu_agent_board *board) {
    uint32_t crc = 0;
    for (uint32_t i = 0; i < board->tensor_count; i++) {
        const npu_agent_tensor *tensor = &board->tensors[i];
        if (tensor->role == NPU_AGENT_INPUT) crc = crc32(crc, tensor->data, tensor->bytes);
    }
    return crc;
}

static const char *run(npu_agent *agent, const char *cursor) {
    const npu_agent_board *board = agent->board;
    uint32_t crc;
    if (!take_number(&cursor, 16, &crc) || crc != crc_of_inputs(board)) return "the inputs differ";
    if (board->reset) board->reset();
    uint32_t start = board->microseconds ? board->microseconds() : 0;
    agent->has_results = board->infer();
    uint32_t end = board->microseconds ? board->microseconds() : 0;
    if (!agent->has_results) return "the inference failed";
    if (board->microseconds) put_counter(agent, "microseconds", end - start);
    for (uint32_t index = 0; board->counter; index++) {
        uint64_t value = 0;
        const char *name = board->counter(index, &value);
        if (!name) break;
        put_counter(agent, name, value);
    }
    begin_line(agent, "ran");
    return NULL;
}

static const char *fetch(npu_agent *agent, const char *cursor) {
    uint32_t index, offset, length;
    const npu_agent_tensor *tensor = take_tensor(agent, &cursor, &index);
    if (!tensor) return "no such tensor";
    if (!take_number(&cursor, 10, &offset) || !take_number(&cursor, 10, &length)) return "bad range";
    if (!is_within(tensor, offset, length)) return "outside the tensor";
    if (!agent->has_results) return "nothing has run";
    begin_line(agent, "data");
    put_number(agent, index);
    put_number(agent, offset);
    put(agent, " ");
    for (uint32_t i = 0; i < length; i++) put_hex(agent, ((const uint8_t *)tensor->data)[offset + i]);
    return NULL;
}

static const char *dispatch(npu_agent *agent, const char *cursor) {
    if (take_word(&cursor, "info ")) return info(agent);
    if (take_word(&cursor, "tensor ")) return describe(agent, cursor);
    if (take_word(&cursor, "put ")) return store(agent, cursor);
    if (take_word(&cursor, "run ")) return run(agent, cursor);
    if (take_word(&cursor, "get ")) return fetch(agent, cursor);
    return "unknown command";
}

bool npu_agent_command(npu_agent *agent, const char *command) {
    const char *cursor = command;
    if (!take_word(&cursor, "npu ")) return false;
    const char *refusal = is_sealed(command) ? dispatch(agent, cursor) : "bad checksum";
    if (refusal) {
        begin_line(agent, "refused");
        put_word(agent, refusal);
    }
    end_line(agent);
    put(agent, "m-ready\r\n");
    return true;
}

/* The two MLPerf Tiny commands with which a host finds a board. */
static void answer_as_stock(npu_agent *agent) {
    if (strcmp(agent->command, "name") == 0) {
        put(agent, "m-name-dut-[");
        put(agent, agent->board->name);
    } else if (strcmp(agent->command, "profile") == 0) {
        put(agent, "m-profile-[npu-sim agent");
    } else {
        put(agent, "e-[Unknown command: ");
        put(agent, agent->command);
    }
    put(agent, "]\r\nm-ready\r\n");
}

void npu_agent_receive(npu_agent *agent, char character) {
    if (character != '%') {
        if (agent->length < NPU_AGENT_COMMAND_BYTES) agent->command[agent->length++] = character;
        return;
    }
    agent->command[agent->length] = 0;
    agent->length = 0;
    if (!npu_agent_command(agent, agent->command)) answer_as_stock(agent);
}

void npu_agent_start(npu_agent *agent, const npu_agent_board *board) {
    memset(agent, 0, sizeof *agent);
    agent->board = board;
    put(agent, "m-init-done\r\nm-ready\r\n");
}
