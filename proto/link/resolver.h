/* Follows a DNS name, from a thread of its own. A lookup that fails leaves the last answer standing, unless it says
 * that the name has no address. */
#pragma once

#include "proto/link/address.h"

typedef struct resolver resolver;

resolver *resolver_new(const link_address *address);
void resolver_free(resolver *r); /* Accepts NULL. Does not wait for a lookup under way. */

/* Replaces the endpoints, and returns true, if there has been an answer since the last call. */
bool resolver_take(resolver *r, endpoint_list *endpoints);
