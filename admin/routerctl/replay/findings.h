/* A replay set beside its recording: the JSON report, and the same for the terminal. */
#pragma once

#include "admin/routerctl/replay/recording.h"

enum { FINDINGS_VERSION = 1 };

json_t *findings_of(const request_file *recording, const answer *replayed);
void findings_print(const json_t *findings);
