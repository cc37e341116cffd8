/* Who may use which route. */
#pragma once

#include "router/api/api_error.h"
#include "router/router.h"

typedef enum {
    ACCESS_CLIENT, /* Needs the API key, if there is one. The default, so that a new route starts closed. */
    ACCESS_ADMIN,  /* Needs the key, or with none, to come from this machine. */
    ACCESS_OPEN,
} access_level;

bool access_check(const router_config *config, access_level level, const http_request *request, api_error *e);
bool access_is_loopback(const char *host); /* A name or an address, without brackets or a port. */
