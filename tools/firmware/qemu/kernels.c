#include "kernels.h"

/* One rounding, with ties up. GCC shifts a negative number arithmetically. */
static int8_t rescale(int32_t sum, int32_t multiplier, int shift, int zero_point) {
    int64_t value = (((int64_t)sum * multiplier + ((int64_t)1 << (shift - 1))) >> shift) + zero_point;
    return (int8_t)(value < INT8_MIN ? INT8_MIN : value > INT8_MAX ? INT8_MAX : value);
}

void pointwise(const pointwise_layer *layer, int pixels, const int8_t *input, int8_t *output) {
    for (int pixel = 0; pixel < pixels; pixel++, input += layer->inputs) {
        const int8_t *weights = layer->weights;
        for (int channel = 0; channel < layer->outputs; channel++, weights += layer->inputs) {
            int32_t sum = layer->biases[channel];
            for (int i = 0; i < layer->inputs; i++) sum += (input[i] - layer->input_zero_point) * weights[i];
            *output++ =
                rescale(sum, layer->multipliers[channel], layer->shifts[channel], layer->output_zero_point);
        }
    }
}

void look_up(const int8_t table[256], int count, const int8_t *input, int8_t *output) {
    for (int i = 0; i < count; i++) output[i] = table[input[i] - INT8_MIN];
}

void transpose(int rows, int columns, const int8_t *input, int8_t *output) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) output[column * rows + row] = *input++;
}
