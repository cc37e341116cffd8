/* Words log-probabilities as OpenAI's chat and completion replies have them, into a choice's unsent lists. */
#pragma once

#include "router/api/reply.h"

void logprobs_add(reply_choice *c, const generation *g, const Pb__Output *output,
                  size_t at);                                                             /* Before it is decoded. */
void logprobs_add_prompt(reply_choice *c, const generation *g, const Pb__Output *output); /* The first output. */
