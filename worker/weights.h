/* A checkpoint's tensors, arranged for the forward pass and placed on a device, which owns them. */
#pragma once

#include "model/checkpoint/config.h"
#include "model/checkpoint/safetensors.h"
#include "worker/device.h"

typedef struct {
    layer_kind kind;
    const float *mixer_norm, *mlp_norm;
    const op_matrix *mixer_in; /* All of the mixer's input projections, stacked. */
    const op_matrix *mixer_out;
    op_attention_layer attention;
    op_gdn_layer gdn;
    const op_matrix *gate_up, *down;
} layer_weights;

typedef struct {
    const op_matrix *embedding, *head; /* The same when they are tied. */
    const float *final_norm;
    int n_layers;
    layer_weights layers[MODEL_MAX_LAYERS];
    tensor_digest digest;
} weights;

/* In both, `files` is NULL for random weights. */

/* Checks that the files hold exactly the tensors that the config calls for, and allocates nothing. */
bool weights_measure(const device *dev, const model_config *config, const safetensors *files, uint64_t *n_bytes,
                     errmsg *err);
bool weights_load(weights *w, const device *dev, const model_config *config, const safetensors *files, errmsg *err);
