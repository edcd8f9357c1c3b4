// The agent around tflite-micro. Build this and ../agent/npu_agent.c into your board's project, and supply
// what is declared under "From the board's project". For an Ethos-U, add ethosu_port.c and the definitions that
// its header lists, and build tflite-micro with its ethos_u kernel.

#include <string.h>

#include "npu_agent.h"
#include "tensorflow/lite/micro/memory_helpers.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/micro/system_setup.h"
#include "tensorflow/lite/schema/schema_generated.h"

#ifdef NPU_BASE
#include "ethosu_port.h"
#endif

// From the board's project.
extern "C" {
extern const unsigned char model_data[];  // The .tflite file, aligned to 16 bytes.
extern const char model_sha256[];         // What sha256sum prints for that file.
void board_write(const char* text, size_t length);
char board_read(void);  // Waits for a character.
uint32_t board_microseconds(void);
}

#ifndef ARENA_BYTES
#define ARENA_BYTES (256 * 1024)
#endif

// With 1, every layer's result is kept, so that a mismatch is traced to its layer. The arena must then hold
// them all. Leave it at 0 for a file that Vela compiled, whose memory plan is fixed.
#ifndef SHOW_INNER_TENSORS
#define SHOW_INNER_TENSORS 0
#endif

namespace {

constexpr uint32_t kMostTensors = 64;

// The arena fills whole cache lines, so that no write of the CPU's beside it can undo one of the NPU's.
// ARENA_SECTION names the linker's section for it, in quotes.
#ifdef ARENA_SECTION
__attribute__((section(ARENA_SECTION)))
#endif
uint8_t arena[(ARENA_BYTES + 31) / 32 * 32] __attribute__((aligned(32)));
tflite::MicroInterpreter* interpreter;
npu_agent_tensor tensors[kMostTensors];
npu_agent_board board;
npu_agent agent;

const char* TypeName(TfLiteType type) {
    switch (type) {
        case kTfLiteBool: return "bool";
        case kTfLiteInt8: return "int8";
        case kTfLiteUInt8: return "uint8";
        case kTfLiteInt16: return "int16";
        case kTfLiteInt32: return "int32";
        case kTfLiteInt64: return "int64";
        case kTfLiteFloat32: return "float32";
        default: return "other";
    }
}

void List(npu_agent_role role, TfLiteType type, void* data, size_t bytes, const char* name) {
    if (board.tensor_count < kMostTensors) {
        tensors[board.tensor_count++] = {role, TypeName(type), data, static_cast<uint32_t>(bytes), name};
    }
}

void ListInnerTensors(const tflite::SubGraph& graph) {
    for (const tflite::Operator* layer : *graph.operators()) {
        for (int index : *layer->outputs()) {
            const TfLiteEvalTensor* tensor = interpreter->GetTensor(index);
            const flatbuffers::String* name = graph.tensors()->Get(index)->name();
            size_t bytes;
            if (tensor && name && tflite::TfLiteEvalTensorByteLength(tensor, &bytes) == kTfLiteOk) {
                List(NPU_AGENT_INNER, tensor->type, tensor->data.data, bytes, name->c_str());
            }
        }
    }
}

void Reset() {
    interpreter->Reset();
#ifdef NPU_BASE
    ethosu_port_clear_counters();
#endif
}

// Says why the firmware stops. `board check` shows it when the board does not answer.
int Fail(const char* reason) {
    for (;;) {
        if (board_read() == '%') board_write(reason, strlen(reason));
    }
}

}  // namespace

int main() {
    tflite::InitializeTarget();

    // The operators of the MLPerf Tiny models, and Vela's.
    static tflite::MicroMutableOpResolver<8> operators;
    operators.AddAdd();
    operators.AddAveragePool2D();
    operators.AddConv2D();
    operators.AddDepthwiseConv2D();
    operators.AddFullyConnected();
    operators.AddReshape();
    operators.AddSoftmax();
#ifdef NPU_BASE
    if (!ethosu_port_start()) return Fail("The Ethos-U driver did not start.\r\n");
    if (operators.AddEthosU() != kTfLiteOk || !operators.FindOp("ethos-u")) {
        return Fail("tflite-micro lacks its ethos_u kernel.\r\n");
    }
    board.counter = ethosu_port_counter;
#endif

    const tflite::Model* model = tflite::GetModel(model_data);
    static tflite::MicroInterpreter instance(model, operators, arena, sizeof arena, nullptr, nullptr,
                                             SHOW_INNER_TENSORS);
    interpreter = &instance;
    if (interpreter->AllocateTensors() != kTfLiteOk) return Fail("An operator or arena space is missing.\r\n");

    for (size_t i = 0; i < interpreter->inputs_size(); i++) {
        const TfLiteTensor* tensor = interpreter->input(i);
        List(NPU_AGENT_INPUT, tensor->type, tensor->data.data, tensor->bytes, "");
    }
    for (size_t i = 0; i < interpreter->outputs_size(); i++) {
        const TfLiteTensor* tensor = interpreter->output(i);
        List(NPU_AGENT_OUTPUT, tensor->type, tensor->data.data, tensor->bytes, "");
    }
    if (SHOW_INNER_TENSORS) ListInnerTensors(*model->subgraphs()->Get(0));

    board.name = "tflite-micro";
    board.model_sha256 = model_sha256;
    board.tensors = tensors;
    board.write = board_write;
    board.infer = [] { return interpreter->Invoke() == kTfLiteOk; };
    board.reset = Reset;
    board.microseconds = board_microseconds;
    npu_agent_start(&agent, &board);
    for (;;) npu_agent_receive(&agent, board_read());
}
