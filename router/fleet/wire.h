/* Gives a fleet its link, its clock and a thread to load models on, all driven by the event loop. */
#pragma once

#include "router/fleet/fleet.h"

struct event_base;
typedef struct wire wire;

/* Draws the config's seed. address and key are link_listen's. */
wire *wire_new(struct event_base *base, const char *address, const char *key, fleet_config config, errmsg *err);
void wire_free(wire *w); /* With its fleet. Accepts NULL. */
fleet *wire_fleet(wire *w);
