/* What a browser says of the page behind a request, and the pages that may use the API (CORS). */
#pragma once

#include "common/options.h"
#include "router/http/http.h"

typedef VEC(char *) origin_list;

/* Each value is a list with commas, or a JSON array. "*" stands for any origin. */
bool origins_parse(const option_list *values, origin_list *origins, errmsg *err);
void origins_free(origin_list *origins);
bool origins_include(const origin_list *origins, const char *origin); /* origin may be NULL. */

bool origins_is_loopback(const char *host); /* A name or an address, without brackets or a port. */
/* Whether Host names this machine in a way that no one's DNS can imitate. Browsers always send one. */
bool origins_host_is_local(const http_request *request);
/* Whether a browser sent it for a page that this machine's own address did not serve. */
bool origins_is_foreign(const http_request *request);

void origins_share_answer(http_request *request); /* Lets the page read it. */
void origins_answer_preflight(http_request *request);
