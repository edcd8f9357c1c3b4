/* Plain int8 kernels, by TOSA's definitions. They share no code with the emulator that they are checked against. */
#ifndef KERNELS_H
#define KERNELS_H

#include <stdint.h>

/* A 1x1 convolution, and the rescale of each of its channels. */
typedef struct {
    int inputs, outputs;
    int input_zero_point, output_zero_point;
    const int8_t *weights; /* [outputs][inputs] */
    const int32_t *biases, *multipliers;
    const int8_t *shifts;
} pointwise_layer;

/* [pixels][inputs] to [pixels][outputs] */
void pointwise(const pointwise_layer *layer, int pixels, const int8_t *input, int8_t *output);

void look_up(const int8_t table[256], int count, const int8_t *input, int8_t *output);

/* [rows][columns] to [columns][rows] */
void transpose(int rows, int columns, const int8_t *input, int8_t *output);

#endif
