/* A float32 softmax over the last axis.
 *   cc -O2 -o softmax docs/examples/softmax.c -lm
 *   opbench run cases/softmax.yaml --backend 'exec:./softmax {dtype} {shape} {axis}'
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc != 4) return fputs("usage: softmax DTYPE SHAPE AXIS\n", stderr), 2;
    if (strcmp(argv[1], "float32") || strcmp(argv[3], "-1")) return fputs("float32 and axis -1 only\n", stderr), 77;

    const char *last = strrchr(argv[2], 'x'); /* the shape is like 32x1024 */
    size_t width = strtoul(last ? last + 1 : argv[2], NULL, 10);
    float *row = malloc(width * sizeof *row);
    FILE *in = fopen("input/input_x.bin", "rb"), *out = fopen("output/y.bin", "wb");
    if (!row || !in || !out) return perror("softmax"), 1;

    while (fread(row, sizeof *row, width, in) == width) {
        float largest = -INFINITY, sum = 0;
        for (size_t i = 0; i < width; i++) largest = fmaxf(largest, row[i]);
        for (size_t i = 0; i < width; i++) sum += row[i] = expf(row[i] - largest);
        for (size_t i = 0; i < width; i++) row[i] /= sum;
        fwrite(row, sizeof *row, width, out);
    }
    return fclose(out) != 0;
}
