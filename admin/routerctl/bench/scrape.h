/* What `bench` reads from a server's /metrics, under Ballast's or vLLM's names. */
#pragma once

#include "admin/routerctl/client.h"
#include "admin/routerctl/drafts.h"

typedef struct {
    bool answered;
    double headroom;     /* Of the fullest pool; NAN if the server names none. */
    draft_counts drafts; /* Since the server started. */
} scrape;

scrape scrape_read(const client *c);
/* All zero unless both were answered, and no counter began again in between. */
draft_counts scrape_drafts_between(const scrape *before, const scrape *after);
