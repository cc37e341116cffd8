#include "worker/forward.h"

/* x += mixer(norm(x)); x += mlp(norm(x)). Each sum is fused into the norm that follows it, so a layer takes the
 * last one's pending delta, and leaves its own in a->delta. */
static void decoder_layer(const device *dev, const layer_weights *layer, const activations *a, const op_act *pending,
                          const op_batch *batch) {
    const op_backend *ops = dev->ops;
    op_device *d = dev->handle;
    int n = batch->n_rows;

    ops->add_norm(d, a->normed, a->residual, pending, layer->mixer_norm, n);
    ops->matmul(d, a->projected, a->normed, layer->mixer_in, n);
    if (layer->kind == LAYER_GDN)
        ops->gdn(d, a->mixed, a->projected, &layer->gdn, batch);
    else
        ops->attention(d, a->mixed, a->projected, &layer->attention, batch);
    ops->matmul(d, a->delta, a->mixed, layer->mixer_out, n);

    ops->add_norm(d, a->normed, a->residual, a->delta, layer->mlp_norm, n);
    ops->matmul(d, a->projected, a->normed, layer->gate_up, n);
    ops->matmul(d, a->delta, a->projected, layer->down, n);
}

void forward(const device *dev, const weights *w, const activations *a, const op_batch *batch) {
    const op_backend *ops = dev->ops;
    op_device *d = dev->handle;

    ops->embed(d, a->residual, w->embedding, batch);
    for (int i = 0; i < w->n_layers; i++) decoder_layer(dev, &w->layers[i], a, i ? a->delta : NULL, batch);
    if (!batch->n_samples) return;

    ops->add_norm(d, a->normed, a->residual, a->delta, w->final_norm, batch->n_rows);
    ops->gather(d, a->sampled, a->normed, batch);
    ops->matmul(d, a->logits, a->sampled, w->head, batch->n_samples);
    ops->sample(d, a->logits, batch);
}
