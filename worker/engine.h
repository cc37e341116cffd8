/* A loaded model with its scheduler: submissions go in, and each step's outputs come out. It owns no socket.
 * One thread uses an engine. */
#pragma once

#include "proto/link.h"
#include "worker/config.h"
#include "worker/replica/device.h"

typedef struct engine engine;

/* Loads config->folder onto the device. The device and the config's strings outlive the engine, and the device keeps
 * the memory until it is closed. Nothing large is allocated unless the whole budget fits. */
engine *engine_new(const worker_config *config, const device *dev, errmsg *err);
void engine_free(engine *e); /* Accepts NULL. */

const Pb__Card *engine_card(const engine *e);
Pb__Load engine_load(const engine *e);
const Pb__Step *engine_cache_listing(engine *e); /* To follow the card. Valid until the next call. */

/* A refusal changes nothing. It sets *overloaded, which may be NULL, if the cause is other requests. */
bool engine_submit(engine *e, const Pb__Submit *message, bool *overloaded, errmsg *err);
void engine_control(engine *e, uint64_t id, Pb__Control__Action action); /* Ignores an id that has ended. */
void engine_cancel_all(engine *e);
void engine_reset_cache(engine *e);

/* Runs one step, and returns false if the device is lost. *step is valid until the next call, and is NULL if no
 * request could run. */
bool engine_step(engine *e, Pb__Step **step, errmsg *err);
/* A row of the last n_vocab logits computed. With speculation off, they lie behind the last step's index-th token; at a
 * fixed depth with an MTP head, behind the last draft for its index-th request. */
bool engine_read_logits(engine *e, int index, float *logits, errmsg *err);
